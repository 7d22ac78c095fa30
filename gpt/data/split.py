"""The second half of `gptlab prepare`: share the spooled documents between the two token files.

What is held out is a passage: a whole document, or a stretch of one that is too long for a fair
sample. Passages fall into groups by their document's checksum, and the first groups are held out,
in that order. So equal documents go the same way, any stretch of the validation file is a sample
of the corpus, and the memory needed does not depend on how many documents there are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt.data.spool import INDEX_ENTRY

GROUPS = 2**20
COPY_BYTES = 2**22
# A document is cut if the validation file could not hold this many of its length.
FEWEST_DOCUMENTS = 16
WANTED_PASSAGES, SHORT_PASSAGE = 256, 256

Numbers = NDArray[np.int64]


def default_fraction(tokens: int) -> float:
    """1%, or up to 10% of a small corpus to reach 100,000 tokens."""
    return max(0.01, min(0.1, 100_000 / tokens))


class Passages(NamedTuple):
    starts: Numbers
    lengths: Numbers
    groups: Numbers
    documents: Numbers


def split_spool(
    spool: Path, total: int, fraction: float, train: IO[bytes], validation: IO[bytes]
) -> int:
    """Write both sides, and return the number of documents that were cut between them."""
    target = fraction * total
    cutter = _Cutter.of(spool, total, target or total * FEWEST_DOCUMENTS)
    sizes = np.zeros(GROUPS, np.int64)
    for block in cutter.passages():
        np.add.at(sizes, block.groups, block.lengths)
    sizes[~_held_out(sizes, target)] = 0
    first = validation.tell()
    places = first + 2 * (np.cumsum(sizes) - sizes)

    position = documents_cut = 0
    with (spool / "tokens").open("rb") as tokens:
        for block in cutter.passages():
            is_held = sizes[block.groups] > 0
            documents_cut += len(
                np.intersect1d(block.documents[is_held], block.documents[~is_held])
            )
            for start, length, group in zip(*(column[is_held].tolist() for column in block[:3])):
                _copy(tokens, train, start - position)
                validation.seek(int(places[group]))
                _copy(tokens, validation, length)
                places[group] += 2 * length
                position = start + length
        _copy(tokens, train, total - position)
    validation.seek(first + 2 * int(sizes.sum()))
    return documents_cut


@dataclass(frozen=True)
class _Cutter:
    spool: Path
    length: int
    is_long: NDArray[np.bool_]
    """By group, so that two documents which differ only in white space are cut alike."""

    @classmethod
    def of(cls, spool: Path, total: int, target: float) -> "_Cutter":
        length = max(target / WANTED_PASSAGES, min(SHORT_PASSAGE, target / 4), total / GROUPS, 1)
        is_long = np.zeros(GROUPS, bool)
        for _, lengths, checksums in _index_blocks(spool):
            is_long[_group(checksums[lengths > max(length, target / FEWEST_DOCUMENTS)], 0)] = True
        return cls(spool, int(length), is_long)

    def passages(self) -> Iterator[Passages]:
        for starts, lengths, checksums in _index_blocks(self.spool):
            most = np.where(self.is_long[_group(checksums, 0)], self.length, lengths)
            counts = -(-lengths // most)
            documents = np.repeat(np.arange(len(counts)), counts)
            numbers = np.arange(len(documents)) - (np.cumsum(counts) - counts)[documents]
            offsets = numbers * self.length
            own = np.minimum(most[documents], lengths[documents] - offsets)
            groups = _group(checksums[documents], numbers)
            yield Passages(starts[documents] + offsets, own, groups, documents)


def _group(checksums: Numbers, numbers: Numbers | int) -> Numbers:
    mixed = (checksums + (numbers << 32)).astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> 31)) * 0x9E3779B97F4A7C15  # 2^64 over the golden ratio
    return (mixed // (2**64 // GROUPS)).astype(np.int64)


def _held_out(sizes: Numbers, target: float) -> NDArray[np.bool_]:
    """The first groups, to the nearest one. Those that many copies have made too large stay."""
    fitting = np.where(sizes <= target / 2, sizes, 0)
    is_held = (fitting > 0) & (np.cumsum(fitting) - fitting / 2 <= target)
    if target and not is_held.any() and len(occupied := np.flatnonzero(sizes)) > 1:
        is_held[occupied[sizes[occupied].argmin()]] = True
    return is_held


def _index_blocks(spool: Path) -> Iterator[tuple[Numbers, Numbers, Numbers]]:
    """The starts, lengths and checksums of the documents, a block at a time."""
    previous_end = 0
    with (spool / "index").open("rb") as index:
        while len(block := np.fromfile(index, INDEX_ENTRY, 2**16)):
            lengths = np.diff(block["end"], prepend=previous_end)
            yield block["end"] - lengths, lengths, block["checksum"].astype(np.int64)
            previous_end = block["end"][-1]


def _copy(source: IO[bytes], target: IO[bytes], tokens: int) -> None:
    for start in range(0, 2 * tokens, COPY_BYTES):
        target.write(source.read(min(COPY_BYTES, 2 * tokens - start)))
