"""A file as the Hub lists it, and the check of a downloaded copy against that listing."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpt.data.checksums import remember, settled_stat
from gpt.data.token_file import read_header
from gpt.errors import UserError

BLOCK_BYTES = 2**23  # large enough for any header


@dataclass(frozen=True)
class HubFile:
    name: str
    url: str
    size: int
    sha256: str | None
    git_id: str | None
    """What the Hub has in place of a sha256, for a small file that git holds itself."""

    @property
    def checksum(self) -> str | None:
        return self.sha256 or self.git_id

    @property
    def partial_name(self) -> str:
        """A name that changes with the checksum, or else with the revision in the URL."""
        key = hashlib.sha256((self.checksum or self.url).encode()).hexdigest()
        return f"{self.name}.{key[:16]}"

    def verify(self, path: Path, wait_for: Callable[[int], None] | None = None) -> bool:
        """Whether `path` has the Hub's size and checksum. Also caches the checksum of its tokens.

        For a file that is still arriving, `wait_for(n)` returns once its first n bytes are there.
        """
        stat = None if wait_for else settled_stat(path)  # so that an edit from now on is noticed
        whole = hashlib.sha256() if self.sha256 else hashlib.sha1(b"blob %d\0" % self.size)
        tokens = hashlib.sha256()
        span = range(0)
        with path.open("rb") as content, ThreadPoolExecutor(1) as second_core:
            for start in range(0, self.size, BLOCK_BYTES):
                stop = min(start + BLOCK_BYTES, self.size)
                if wait_for:
                    wait_for(stop)
                if start == 0:
                    span = _token_span(path)
                block = memoryview(os.pread(content.fileno(), stop - start, start))
                hashing = second_core.submit(whole.update, block)
                tokens.update(block[max(0, span.start - start) : max(0, span.stop - start)])
                hashing.result()
        has_checksum = not self.checksum or whole.hexdigest() == self.checksum
        matches = has_checksum and path.stat().st_size == self.size
        if matches and span.stop:
            remember(path, stat or settled_stat(path), tokens.hexdigest())
        return matches


def _token_span(path: Path) -> range:
    """Which bytes are tokens. A file that has none is refused later, when it is opened."""
    try:
        offset, count = read_header(path)
    except UserError:
        return range(0)
    return range(offset, offset + 2 * count)
