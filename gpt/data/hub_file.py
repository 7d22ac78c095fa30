"""A file as the Hub lists it, and the one pass over its bytes that gives both of its checksums."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpt.data.token_file import read_header
from gpt.errors import UserError

BLOCK_BYTES = 2**23  # the first holds any header


@dataclass(frozen=True)
class Verdict:
    matches: bool
    """Whether the file has the Hub's size and checksum."""
    token_checksum: str | None
    """What `TokenFile.checksum` would give, if it is a token file."""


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
        """After the content, or else after the revision, which the URL holds."""
        key = hashlib.sha256((self.checksum or self.url).encode()).hexdigest()
        return f"{self.name}.{key[:16]}"

    def verify(self, path: Path, wait_for: Callable[[int], None] = lambda _: None) -> Verdict:
        """The file may still be arriving. `wait_for(n)` returns once its first n bytes have."""
        whole = hashlib.sha256() if self.sha256 else hashlib.sha1(b"blob %d\0" % self.size)
        tokens, span = hashlib.sha256(), range(0)
        with path.open("rb") as content, ThreadPoolExecutor(1) as second_core:
            for start in range(0, self.size, BLOCK_BYTES):
                stop = min(start + BLOCK_BYTES, self.size)
                wait_for(stop)
                if start == 0:
                    span = _token_span(path)
                block = memoryview(os.pread(content.fileno(), stop - start, start))
                hashing = second_core.submit(whole.update, block)
                tokens.update(block[max(0, span.start - start) : max(0, span.stop - start)])
                hashing.result()
        has_checksum = not self.checksum or whole.hexdigest() == self.checksum
        matches = has_checksum and path.stat().st_size == self.size
        return Verdict(matches, tokens.hexdigest() if span.stop else None)


def _token_span(path: Path) -> range:
    """Which bytes are tokens. A file that has none is refused later, when it is opened."""
    try:
        offset, count = read_header(path)
    except UserError:
        return range(0)
    return range(offset, offset + 2 * count)
