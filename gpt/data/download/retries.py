"""Which failed requests to the Hub are made again, and after what pause."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from gpt.console import duration, say
from gpt.errors import UserError
from gpt.hub_client import hub_reason

T = TypeVar("T")

# Seconds before each retry. The list starts over whenever new bytes have arrived.
PAUSES: tuple[float, ...] = (1, 2, 4, 8, 16, 32, 60)
LONGEST_WAIT_SECONDS = 900
AGAIN = "run the same command again, which carries on from what has arrived."


class Retries:
    """Retries for several threads. Requests that fail together count once, and share one pause."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.cancelled = threading.Event()
        self._failures = 0
        self._pauses_taken = 0
        self._pausing = threading.Lock()

    def call(self, request: Callable[[], T]) -> T:
        while True:
            with self._pausing:  # no request begins during a pause
                pauses_before = self._pauses_taken
            try:
                return request()
            except Exception as error:  # the client passes on whatever its HTTP library raises
                if isinstance(error, UserError) or self.cancelled.is_set():
                    raise
                self._recover(error, pauses_before)

    def note_progress(self) -> None:
        self._failures = 0

    def sleep(self, seconds: float) -> None:
        self.cancelled.wait(seconds)

    def _recover(self, error: Exception, pauses_before: int) -> None:
        """Pause before the next attempt, or give up if there should be none."""
        failed = f"Downloading {self.repo} from the Hub failed ({hub_reason(error):.300})"
        if not _is_temporary(error):
            raise UserError(
                f"{failed}. Check data.dataset and, for a private or gated dataset, "
                "`hf auth login`. Then run the same command again."
            ) from error
        asked = _wait_asked_for(error)
        if asked > LONGEST_WAIT_SECONDS:
            raise UserError(f"{failed}. Wait {duration(asked)}, as it asks, and {AGAIN}") from error

        with self._pausing:
            if self._pauses_taken > pauses_before:
                return
            failures = self._failures + 1
            if failures > len(PAUSES):
                raise UserError(
                    f"{failed} {failures} times in a row. Check the network, and {AGAIN}"
                ) from error
            self._failures = failures
            pause = max(asked, PAUSES[failures - 1])
            say(f"{failed}. Retry {failures} of {len(PAUSES)} in {pause:.0f} s")
            self.sleep(pause)
            self._pauses_taken += 1


def _is_temporary(error: Exception) -> bool:
    from huggingface_hub.errors import HfHubHTTPError, HTTPError

    if not isinstance(error, HfHubHTTPError):
        return isinstance(error, HTTPError | EOFError)
    response = error.response
    if response.status_code == 403:
        # From the storage host, it means that a link has expired. The Hub will give a new one.
        return any(earlier.url.netloc != response.url.netloc for earlier in response.history)
    return response.status_code in (408, 429) or response.status_code >= 500


def _wait_asked_for(error: Exception) -> float:
    """Retry-After, as seconds or as a date, or else the end of the Hub's own rate limit."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import parse_ratelimit_headers

    if not isinstance(error, HfHubHTTPError):
        return 0
    headers: Mapping[str, str] = error.response.headers
    after = headers.get("Retry-After", "")
    with suppress(ValueError, OverflowError):
        if after.isdigit():
            return int(after)
        return parsedate_to_datetime(after).timestamp() - time.time()
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0
