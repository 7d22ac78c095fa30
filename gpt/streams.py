"""Cope with a stdout or stderr that is closed, full, disconnected or not UTF-8."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from gpt.console import say
from gpt.errors import UserError


class _Guarded:
    """Goes to /dev/null once a write has failed. If it is essential, the command then ends."""

    def __init__(self, stream: TextIO, name: str, *, is_essential: bool) -> None:
        self._stream = stream
        self._name = name
        self.is_essential = is_essential
        self._failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # What is still buffered would fail again at exit, and turn the status into 120.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)
            self._failure = error
            if not self.is_essential and error.errno not in (errno.EPIPE, errno.EIO):
                say(f"Cannot write to {self._name} ({error.strerror}). See the report instead.")
        # Raise at every later write too, because a library may swallow the first error.
        if self._failure and self.is_essential:
            if self._failure.errno == errno.EPIPE:
                sys.exit(1)  # the reader, such as `head`, has stopped reading
            raise UserError(
                f"Cannot write to {self._name} ({self._failure.strerror}). Send it to a terminal, "
                "or to a file with room."
            )


@contextmanager
def guarded() -> Iterator[None]:
    """A failure to print a result ends a command. One to print a message does not."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # Otherwise the next file to be opened would get this descriptor, and our output with
            # it. /dev/null is opened read-only, so that writing fails as on a closed stream.
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    out: Any = _Guarded(sys.stdout, "standard output", is_essential=True)
    err: Any = _Guarded(sys.stderr, "standard error", is_essential=False)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def let_output_fail() -> None:
    """Keep going if stdout fails. This is for commands that also save their results to disk."""
    if isinstance(sys.stdout, _Guarded):
        sys.stdout.is_essential = False
