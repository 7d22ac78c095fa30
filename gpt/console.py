"""Messages and progress bars. They go to stderr, so that stdout has only a command's result."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

SECONDS_BETWEEN_LINES = 5.0
STDERR = 2  # the file descriptor

Progress = Callable[[float, str], None]
"""Called with the amount of work done and a line that describes it."""


def is_rank_zero() -> bool:
    """Under torchrun, only this process prints results."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    # A closed terminal or pipe must not cost a run its last checkpoint.
    with suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def library_output_to(descriptor: int) -> Iterator[None]:
    """Redirect what libraries such as gloo and NCCL print to stdout, which would break --json."""
    stdout = os.dup(1)
    os.dup2(descriptor, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def printable(text: str) -> str:
    """Replace control characters, which a terminal would obey, and bytes that are not UTF-8."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def hours(seconds: float) -> str:
    """Format an estimated time, which is only good to about two digits."""
    count = max(seconds / 3600, 0.001)
    return f"{count:,.0f}" if count >= 10 else f"{count:.2g}"


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


@contextmanager
def progress(total: float | None, *, silent: bool = False) -> Iterator[Progress]:
    """Show a bar on a terminal, and a plain line every few seconds anywhere else."""
    if silent:
        yield lambda done, line: None
        return
    if not sys.stderr.isatty():
        yield _occasional_lines()
        return

    from rich import progress as rich
    from rich.console import Console

    text = rich.TextColumn("{task.description}", markup=False)
    bar = rich.Progress(rich.BarColumn(16), text, console=Console(stderr=True), auto_refresh=False)
    task = bar.add_task("", total=total)

    def update(done: float, line: str) -> None:
        with suppress(OSError):
            bar.update(task, completed=done, description=printable(line), refresh=True)

    bar.start()
    try:
        yield update
    finally:
        with suppress(OSError):
            bar.stop()


def _occasional_lines() -> Progress:
    due = 0.0

    def update(done: float, line: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + SECONDS_BETWEEN_LINES
            say(line)

    return update
