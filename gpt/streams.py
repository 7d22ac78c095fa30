"""Standard streams that are closed, full, gone or not UTF-8."""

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
    """A stream that leads to /dev/null from its first failure on."""

    def __init__(self, stream: TextIO, name: str, *, is_essential: bool) -> None:
        self._stream, self._name, self.is_essential = stream, name, is_essential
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
        # At every write from then on, because a library may swallow the first.
        if self._failure and self.is_essential:
            if self._failure.errno == errno.EPIPE:
                sys.exit(1)  # its reader has seen enough
            raise UserError(
                f"Cannot write to {self._name} ({self._failure.strerror}). Send it to a terminal, "
                "or to a file with room."
            )


@contextmanager
def guarded() -> Iterator[None]:
    """A failure to print a result ends a command. One to print a message does not."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # The next file to be opened would take the number, and get what is printed. Writing
            # to this stand-in fails as it does to a closed stream.
            os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
        if descriptor and isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    out: Any = _Guarded(sys.stdout, "standard output", is_essential=True)
    err: Any = _Guarded(sys.stderr, "standard error", is_essential=False)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def let_output_fail() -> None:
    """For a command whose results are on disk, and whose work must outlive its terminal."""
    if isinstance(sys.stdout, _Guarded):
        sys.stdout.is_essential = False
