"""Notice a request to stop, and leave acting on it to the next step boundary."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A study sets this for its runs: how many of them share the machine.
SIDE_BY_SIDE = "GPTLAB_SIDE_BY_SIDE"


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether this process has been asked to stop."""
    received: list[int] = []
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means carry on
        numbers.append(signal.SIGHUP)
    earlier = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}

    # A run would outlive a torchrun or a study that is killed, and keep the GPUs and the folder.
    launcher = os.getppid() if os.environ.keys() & {"TORCHELASTIC_RUN_ID", SIDE_BY_SIDE} else None
    try:
        yield lambda: bool(received) or launcher not in (None, os.getppid())
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
