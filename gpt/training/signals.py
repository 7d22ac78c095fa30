"""Notice a request to stop, such as Ctrl-C, so that the run can save between two steps."""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpt.streams import let_output_fail

# A study sets this for its runs: how many of them share the machine.
SIDE_BY_SIDE = "GPTLAB_SIDE_BY_SIDE"

# Read at start-up, because torchrun may be killed during a download or while compiling.
_FIRST_PARENT = os.getppid()
_received: list[int] = []


@contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Keep running after a hang-up, such as a dropped SSH connection.

    HUP is ignored rather than handled, so that compilers and a study's runs inherit that. Under
    torchrun it is left alone: a torchrun that passes HUP on kills its ranks 30 seconds later.
    """
    earlier = signal.getsignal(signal.SIGHUP)
    if not _is_under_torchrun():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        let_output_fail()
        yield
    finally:
        signal.signal(signal.SIGHUP, earlier)


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether this process has been asked to stop."""
    _received.clear()
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():  # only it can handle signals
        numbers = []
    earlier = {n: signal.signal(n, lambda number, _: _received.append(number)) for n in numbers}
    try:
        yield lambda: bool(_received) or _is_orphaned()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def passing_signals_on() -> Iterator[None]:
    """From Python, Ctrl-C saves the run and then interrupts the caller too."""
    _received.clear()
    yield
    if _received:
        signal.raise_signal(_received[0])


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _is_orphaned() -> bool:
    """Whether the torchrun or the study that started this run has died. The run then stops too."""
    if _is_under_torchrun() and os.getppid() != _FIRST_PARENT:
        return True
    # A study never writes to its runs' stdin, so that only becomes readable when the study dies.
    return SIDE_BY_SIDE in os.environ and bool(select.select([0], [], [], 0)[0])
