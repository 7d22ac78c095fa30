"""The command line. Each command imports what it needs when it runs, so --help loads no torch."""

import errno
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import click

import gpt
from gpt import files, streams
from gpt.cli.bench import bench, gpus
from gpt.cli.common import HELP_OPTIONS
from gpt.cli.configs import configs
from gpt.cli.evaluate import evaluate
from gpt.cli.models import export, sample, upload
from gpt.cli.prepare import convert, prepare
from gpt.cli.studies import report, study
from gpt.cli.train import train
from gpt.console import printable, say
from gpt.errors import UserError, users_traceback
from gpt.subprocesses import safe_path

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@click.group(context_settings=HELP_OPTIONS)
@click.version_option(gpt.__version__)
def gptlab() -> None:
    """Pretrain GPT-2-small-class models, and find out whether a change helped.

    Start with: gptlab train quickstart datasets
    """


gptlab.add_command(bench)
gptlab.add_command(configs)
gptlab.add_command(convert)
gptlab.add_command(evaluate)
gptlab.add_command(export)
gptlab.add_command(gpus)
gptlab.add_command(prepare)
gptlab.add_command(report)
gptlab.add_command(sample)
gptlab.add_command(study)
gptlab.add_command(train)
gptlab.add_command(upload)


def main(command: click.Command = gptlab) -> None:
    """Run a command, and turn each error that the user can fix into one message."""
    with streams.guarded(), safe_path():
        try:
            command.main()
        except UserError as error:
            _fail(f"Error: {error}", error.exit_status)
        except Exception as error:
            traceback = users_traceback(error)
            if traceback:
                _fail(f"{traceback}Error: your code raised the exception above.")
            if isinstance(error, OSError) and (error.filename is not None or _is_disk_full(error)):
                cause = f"{error.filename or 'Cannot write'}: {error.strerror}"
                _fail(f"Error: {cause}. Check the path, its permissions and its disk.")
            raise


def _is_disk_full(error: OSError) -> bool:
    return error.errno in DISK_FULL or "No usable temporary directory" in str(error)


def _fail(message: str, status: int = UserError.exit_status) -> NoReturn:
    """Print the message and exit. Under torchrun, only one rank of each machine prints it."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if not error_file.is_absolute() or not error_file.parent.is_dir():
        say(message)
        sys.exit(status)

    # torchrun gives each rank a folder in a common parent, where we log what has been printed.
    encoded = printable(message).encode()
    already_printed = b""
    with ExitStack() as stack:
        with suppress(UserError, OSError):  # on a full disk, every rank prints it
            log = stack.enter_context(files.lock(error_file.parents[1] / "gptlab-errors"))
            log.seek(0)
            already_printed = log.read()
            log.write(encoded)
        if encoded not in already_printed:
            say(message)
    os._exit(status)  # a normal exit can wait forever for ranks that are inside a collective
