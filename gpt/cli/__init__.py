"""Parse, call, print. Commands import what they need when they run, so --help loads no torch."""

import os
import sys
from pathlib import Path
from typing import NoReturn

import click

import gpt
from gpt import files
from gpt.cli.bench import bench
from gpt.cli.configs import configs
from gpt.cli.gpus import gpus
from gpt.cli.models import evaluate, export, sample, upload
from gpt.cli.prepare import prepare
from gpt.cli.studies import report, study
from gpt.cli.train import train
from gpt.console import output_may_close, say
from gpt.errors import UserError


@click.group(
    commands=[
        train,
        prepare,
        evaluate,
        sample,
        export,
        upload,
        bench,
        study,
        report,
        configs,
        gpus,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(gpt.__version__)
def gptlab() -> None:
    """Pretrain GPT-2-small-class models, and find out whether a change helped.

    Start with: gptlab train quickstart datasets
    """


def main(command: click.Command = gptlab) -> None:
    try:
        command.main()
    except UserError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        if error.filename is None:
            raise
        _fail(
            f"{error.filename}: {error.strerror}. Check the path, its permissions and its disk.", 2
        )


@output_may_close()
def _fail(message: str, status: int) -> NoReturn:
    """Say it once per machine, however many ranks have met it."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if not error_file.is_absolute() or not error_file.parent.is_dir():
        say(f"Error: {message}")
        sys.exit(status)

    # torchrun gives the ranks of one attempt neighbouring folders.
    with files.lock(error_file.parents[1] / "gptlab-errors") as said:
        said.seek(0)
        if message not in said.read():
            say(f"Error: {message}")
            said.write(message)
    os._exit(status)  # an orderly exit can wait for ever on ranks that are inside a collective
