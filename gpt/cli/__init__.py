"""Parse, call, print. Commands import what they need when they run, so --help loads no torch."""

import errno
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import click

import gpt
from gpt import files, streams
from gpt.cli.bench import bench
from gpt.cli.configs import configs
from gpt.cli.evaluate import evaluate
from gpt.cli.gpus import gpus
from gpt.cli.models import export, sample, upload
from gpt.cli.prepare import convert, prepare
from gpt.cli.studies import report, study
from gpt.cli.train import train
from gpt.console import printable, say
from gpt.errors import UserError, users_traceback
from gpt.subprocesses import safe_path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@click.group(
    commands=[
        train,
        prepare,
        convert,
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
    with streams.guarded(), safe_path():
        try:
            command.main()
        except Exception as error:
            if shown := users_traceback(error):
                _fail("your code raised the exception above.", UserError.exit_status, shown)
            if isinstance(error, UserError):
                _fail(str(error), error.exit_status)
            if isinstance(error, OSError) and (error.filename is not None or _is_full(error)):
                what = error.filename or "Cannot write"
                _fail(f"{what}: {error.strerror}. Check the path, its permissions and its disk.", 2)
            raise


def _is_full(error: OSError) -> bool:
    return error.errno in NO_ROOM or "No usable temporary directory" in str(error)


def _fail(message: str, status: int, traceback: str = "") -> NoReturn:
    """Say it once per machine, however many ranks have met it."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if not error_file.is_absolute() or not error_file.parent.is_dir():
        say(f"{traceback}Error: {message}")
        sys.exit(status)

    # torchrun gives the ranks of one attempt neighbouring folders.
    line, earlier = printable(f"{traceback}Error: {message}"), b""
    with ExitStack() as stack:
        with suppress(UserError, OSError):  # on a full disk, every rank says it
            said = stack.enter_context(files.lock(error_file.parents[1] / "gptlab-errors"))
            said.seek(0)
            earlier = said.read()
            said.write(line.encode())
        if line.encode() not in earlier:
            say(line)
    os._exit(status)  # an orderly exit can wait for ever on ranks that are inside a collective
