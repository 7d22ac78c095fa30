"""Notice a request to stop, and leave acting on it to the next step boundary."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether this process has been asked to stop."""
    received: list[int] = []
    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means carry on
        numbers.append(signal.SIGHUP)
    earlier = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}

    # torchrun's workers outlive a torchrun that is killed, and would keep the GPUs and the folder.
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
    try:
        yield lambda: bool(received) or launcher not in (None, os.getppid())
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
