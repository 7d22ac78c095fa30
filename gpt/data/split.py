"""The second half of `gptlab prepare`: share the spooled documents between the two token files.

Documents fall into groups by their checksum, and a group goes to one side whole. Equal documents
are in the same group, and the memory needed does not depend on how many there are.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from gpt.data.spool import INDEX_ENTRY

GROUPS = 2**20
COPY_BYTES = 2**22

Numbers = NDArray[np.int64]


def default_fraction(tokens: int) -> float:
    """1%, or up to 10% of a small corpus to reach 100,000 tokens."""
    return max(0.01, min(0.1, 100_000 / tokens))


def split_spool(spool: Path, fraction: float, train: IO[bytes], validation: IO[bytes]) -> int:
    """Write both sides, and return the number of documents that were cut between them."""
    sizes = np.zeros(GROUPS, np.int64)
    for _, lengths, groups in _index_blocks(spool):
        np.add.at(sizes, groups, lengths)
    shares = _held_out_shares(sizes, fraction)

    position = documents_cut = 0
    with (spool / "tokens").open("rb") as tokens:
        for ends, lengths, groups in _index_blocks(spool):
            tails = np.round(lengths * shares[groups]).astype(np.int64)
            documents_cut += int(((tails > 0) & (tails < lengths)).sum())
            for end, tail in zip(ends[tails > 0].tolist(), tails[tails > 0].tolist()):
                _copy(tokens, train, end - tail - position)
                _copy(tokens, validation, tail)
                position = end
        _copy(tokens, train, int(sizes.sum()) - position)
    return documents_cut


def _held_out_shares(sizes: Numbers, fraction: float) -> NDArray[np.float64]:
    """How much of each group's documents is held out: all or nothing, unless they are too few."""
    total = int(sizes.sum())
    target = fraction * total
    shares, held = np.zeros(GROUPS), 0
    occupied = np.flatnonzero(sizes)
    for group, size in zip(occupied, sizes[occupied]):
        if held + size <= target:
            shares[group], held = 1, held + size
    if held < target / 2:
        # Every other group overshoots. Take the smallest, or just its documents' ends if it is
        # too much of the corpus to give up.
        rest = occupied[shares[occupied] == 0]
        group = rest[sizes[rest].argmin()]
        fits = len(rest) > 1 and held + sizes[group] <= max(2 * target, 0.4 * total)
        shares[group] = 1 if fits else (target - held) / sizes[group]
    return shares


def _index_blocks(spool: Path) -> Iterator[tuple[Numbers, Numbers, Numbers]]:
    """The ends, lengths and groups of the documents, a block at a time."""
    previous_end = 0
    with (spool / "index").open("rb") as index:
        while len(block := np.fromfile(index, INDEX_ENTRY, 2**18)):
            ends = block["end"]
            yield ends, np.diff(ends, prepend=previous_end), block["checksum"] % GROUPS
            previous_end = ends[-1]


def _copy(source: IO[bytes], target: IO[bytes], tokens: int) -> None:
    for start in range(0, 2 * tokens, COPY_BYTES):
        target.write(source.read(min(COPY_BYTES, 2 * tokens - start)))
