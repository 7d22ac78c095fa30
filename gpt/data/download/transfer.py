"""Fill a partial file from a URL, on several streams at once."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

from gpt.data.download.partial_file import PartialFile, Piece
from gpt.data.download.retries import Retries

STREAMS = 16
TIMEOUT_SECONDS = 30.0
# A stream needs the GIL after each read. Beside a busy thread, such as one that compiles, it would
# wait 5 ms for it every time, unless Python is told to switch threads sooner.
SWITCH_INTERVAL_SECONDS = 0.0002


class Transfer:
    """The streams run for as long as the `with` block, and take the pieces in order."""

    def __init__(self, url: str, file: PartialFile, repo: str) -> None:
        self.url = url
        self.file = file
        self._retries = Retries(repo)
        self._waiting: SimpleQueue[Piece] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._running = 0
        self._usual_interval = sys.getswitchinterval()

    def __enter__(self) -> Self:
        has_pieces_left = len(self.file.pieces) > 1 and self.file.missing
        if has_pieces_left and not self._retries.call(self._serves_ranges):
            self.file.join_pieces()
        self.file.write_journal()
        for piece in self.file.pieces:
            if piece.missing:
                self._waiting.put(piece)
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        self._running = min(STREAMS, self._waiting.qsize())
        for _ in range(self._running):
            # A daemon, because one that waits on a silent server must not hold up our exit.
            threading.Thread(target=self._stream, name="download", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._retries.cancelled.set()
        sys.setswitchinterval(self._usual_interval)

    def has_reached(self, position: int, timeout: float) -> bool:
        """Whether all bytes before `position` are in the file. Raises any stream's failure."""
        is_there = self._has_reached(position)
        with suppress(Empty):
            failure = self._outcomes.get(block=not is_there, timeout=timeout)
            if failure:
                raise failure
            self._running -= 1
        return is_there

    def _has_reached(self, position: int) -> bool:
        if position == self.file.size:
            return not self._running  # the file is then closed too, so its times are final
        return self.file.first_gap >= position

    def _serves_ranges(self) -> bool:
        with _get(self.url, "bytes=0-0") as response:
            return response.status_code == 206

    def _stream(self) -> None:
        try:
            while True:
                piece = self._waiting.get_nowait()
                self._retries.call(partial(self._receive, piece))
        except Empty:
            self._outcomes.put(None)
        except Exception as error:
            self._outcomes.put(error)

    def _receive(self, piece: Piece) -> None:
        """Request the rest of a piece. The Hub redirects each request to a fresh storage link."""
        if self._retries.cancelled.is_set() or not piece.missing:
            return
        is_last = piece.stop == self.file.size
        wanted = f"bytes={piece.position}-{'' if is_last else piece.stop - 1}"
        # If the server sends too much, one extra byte is kept, so that the size check fails.
        limit = piece.stop + 1 if is_last else piece.stop
        with _get(self.url, wanted) as response, self.file.appending(piece) as append:
            for chunk in _chunks_from(piece.position, response):
                if self._retries.cancelled.is_set() or piece.position == limit:
                    return
                if chunk:
                    append(chunk[: limit - piece.position])
                    self._retries.note_progress()
        if piece.missing:
            raise EOFError("the answer ended early")


@contextmanager
def _get(url: str, byte_range: str) -> Iterator[Any]:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if byte_range != "bytes=0-":
        headers["Range"] = byte_range
    # The session follows redirects, and drops the token from one that leads to another origin.
    with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        yield response


def _chunks_from(position: int, response: Any) -> Iterator[memoryview]:
    """The body from `position` on. A server that ignores Range sends earlier bytes too."""
    start = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
    surplus = position - (int(start[1]) if start else 0)
    if surplus < 0:
        raise EOFError("the answer was another part of the file")
    for chunk in response.iter_bytes():
        yield memoryview(chunk)[surplus:]
        surplus = max(0, surplus - len(chunk))
