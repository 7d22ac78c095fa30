"""Cut the spooled documents into passages, and give equal passages the same group number.

A short document is one passage, and its checksum decides its group. A long one is cut at anchors,
which are places where the hash of the last few tokens is unusually low (content-defined chunking).
That hash decides the group of the passage that follows. So two editions of a book are cut in the
same places, whatever one of them adds and however its lines are wrapped.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt.data.prepare.spool import INDEX_ENTRY
from gpt.data.tokenizer import Tokenizer

GROUPS = 2**20
# A document is long if the validation file could not hold this many of its length.
FEWEST_DOCUMENTS = 16
WANTED_PASSAGES = 512  # in the validation file
SHORT_PASSAGE = 200  # tokens
WINDOW = 32  # the number of tokens in an anchor's hash
BLOCK_TOKENS = 2**16

Numbers = NDArray[np.int64]


class Passages(NamedTuple):
    starts: Numbers
    lengths: Numbers
    groups: Numbers
    documents: Numbers


@dataclass(frozen=True)
class Cutter:
    spool: Path
    length: int
    """A passage's usual length."""
    anchors: dict[int, tuple[Numbers, Numbers]]
    """The starts and hashes of each long document's passages, by the start of the document."""

    @classmethod
    def of(cls, spool: Path, tokenizer: Tokenizer, total: int, held_out: float) -> "Cutter":
        usual = max(held_out / WANTED_PASSAGES, min(SHORT_PASSAGE, held_out / 8), total / GROUPS, 1)
        longest = max(usual, held_out / FEWEST_DOCUMENTS)
        # Decided per group, so that documents which differ only in white space are treated alike.
        is_long = np.zeros(GROUPS, bool)
        if held_out:
            for _, lengths, checksums in _index_blocks(spool):
                is_long[_group(checksums[lengths > longest])] = True
        hashes = [zlib.crc32(symbol.strip()) for symbol in tokenizer.symbols]
        table = np.where(hashes, _mixed(np.array(hashes)) >> 32, 0).astype(np.uint32)
        anchors = {
            int(starts[n]): _anchors(spool, table, int(starts[n]), int(lengths[n]), int(usual))
            for starts, lengths, checksums in _index_blocks(spool)
            for n in np.flatnonzero(is_long[_group(checksums)])
        }
        return cls(spool, int(usual), anchors)

    def by_position(self) -> "Cutter":
        """Cut at even steps instead, for text so repetitive that its anchors are all alike."""
        firsts = {start: (at[:1], keys[:1]) for start, (at, keys) in self.anchors.items()}
        return Cutter(self.spool, max(1, self.length // 3), firsts)

    def passages(self) -> Iterator[Passages]:
        """All passages in the order of the spool, a block at a time."""
        for starts, lengths, checksums in _index_blocks(self.spool):
            is_long = np.isin(starts, list(self.anchors))
            whole = np.stack([starts, lengths, _group(checksums), starts])[:, ~is_long]
            cut = map(self._cut, starts[is_long].tolist(), lengths[is_long].tolist())
            columns = np.concatenate([whole, *cut], 1)
            yield Passages(*columns[:, columns[0].argsort()])

    def _cut(self, start: int, length: int) -> Numbers:
        """A long document's passages. Where anchors are far apart, it is also cut at even steps."""
        at, keys = self.anchors[start]
        longest = 3 * self.length
        counts = -(-np.diff(at, append=start + length) // longest)  # passages after each anchor
        numbers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        starts = np.repeat(at, counts) + numbers * longest
        lengths = np.diff(starts, append=start + length)
        groups = _group(np.repeat(keys, counts) + (numbers << 32))
        return np.stack([starts, lengths, groups, np.full_like(starts, start)])


def _anchors(
    spool: Path, table: NDArray[np.uint32], start: int, length: int, usual: int
) -> tuple[Numbers, Numbers]:
    """The positions and hashes of a document's anchors, about `usual` tokens apart.

    `table` has the hash of each token without its white space, and 0 for pure white space.
    """
    places = [np.array([start])]
    hashes = []
    recent = np.zeros(WINDOW, np.uint32)
    for block in range(start, start + length, BLOCK_TOKENS):
        count = min(BLOCK_TOKENS, start + length - block)
        values = table.take(np.fromfile(spool / "tokens", "<u2", count, offset=2 * block))
        visible = np.flatnonzero(values)
        joined = np.concatenate([recent, values[visible]])
        if block == start:  # no anchor comes before the first passage, so its own start is hashed
            hashes.append(np.array([zlib.crc32(joined[: 2 * WINDOW].data)]))
        windows = _window_hashes(joined)[1:]
        recent = joined[-WINDOW:]
        found = np.flatnonzero(windows <= (2**32 - 1) // usual)
        places.append(block + visible[found] + 1)
        hashes.append(windows[found])
    at = np.concatenate(places)
    is_kept = (np.diff(at, prepend=start - usual) > usual // 8) & (at < start + length)
    return at[is_kept], np.concatenate(hashes).astype(np.int64)[is_kept]


def _window_hashes(values: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A hash of every WINDOW values in a row. Each round doubles the length of the windows."""
    for half in (2**power for power in range(WINDOW.bit_length() - 1)):
        values = (values[:-half] ^ (values[:-half] >> 15)) * np.uint32(0x9E3779B1) + values[half:]
    return values


def _mixed(values: Numbers) -> NDArray[np.uint64]:
    mixed = values.astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> 31)) * 0x9E3779B97F4A7C15  # 2^64 over the golden ratio
    return mixed


def _group(keys: Numbers) -> Numbers:
    return (_mixed(keys) // (2**64 // GROUPS)).astype(np.int64)


def _index_blocks(spool: Path) -> Iterator[tuple[Numbers, Numbers, Numbers]]:
    """The starts, lengths and checksums of the documents, a block at a time."""
    previous_end = 0
    with (spool / "index").open("rb") as index:
        while index.peek(1):
            block = np.frombuffer(index.read(2**16 * INDEX_ENTRY.itemsize), INDEX_ENTRY)
            lengths = np.diff(block["end"], prepend=previous_end)
            yield block["end"] - lengths, lengths, block["checksum"].astype(np.int64)
            previous_end = block["end"][-1]
