"""The second half of `gptlab prepare`: divide the spooled documents between the two token files.

Each passage belongs to a group, by a hash of its text. The groups with the lowest numbers are held
out, and written in order of their numbers. So duplicates land on the same side, any stretch of the
validation file is a sample of the corpus, and memory does not grow with the number of documents.
"""

from pathlib import Path
from typing import IO

import numpy as np

from gpt.data.prepare.passages import GROUPS, Cutter, Numbers
from gpt.data.tokenizer import Tokenizer

COPY_BYTES = 2**22


def default_fraction(tokens: int) -> float:
    """1%, or up to 10% of a small corpus to reach 100,000 tokens."""
    return max(0.01, min(0.1, 100_000 / tokens))


def split_spool(
    spool: Path, tokenizer: Tokenizer, fraction: float, train: IO[bytes], validation: IO[bytes]
) -> int:
    """Write both sides, and return the number of documents that were cut between them."""
    total = (spool / "tokens").stat().st_size // 2
    target = fraction * total
    cutter = Cutter.of(spool, tokenizer, total, target)
    sizes = _held_out_sizes(cutter, target)
    if sizes.sum() < target / 2:
        cutter = cutter.by_position()
        sizes = _held_out_sizes(cutter, target)
    first = validation.tell()
    offsets = first + 2 * (np.cumsum(sizes) - sizes)  # where each group's next passage goes

    position = documents_cut = 0
    with (spool / "tokens").open("rb") as tokens:
        for block in cutter.passages():
            is_held = sizes[block.groups] > 0
            on_both_sides = np.intersect1d(block.documents[is_held], block.documents[~is_held])
            documents_cut += len(on_both_sides)
            held = np.stack([block.starts, block.lengths, block.groups], axis=1)[is_held]
            for start, length, group in held.tolist():
                _copy(tokens, train, start - position)
                validation.seek(int(offsets[group]))
                _copy(tokens, validation, length)
                offsets[group] += 2 * length
                position = start + length
        _copy(tokens, train, total - position)
    validation.seek(first + 2 * int(sizes.sum()))
    return documents_cut


def _held_out_sizes(cutter: Cutter, target: float) -> Numbers:
    """The number of tokens in each held-out group, and 0 for each group that is trained on."""
    sizes = np.zeros(GROUPS, np.int64)
    for block in cutter.passages():
        np.add.at(sizes, block.groups, block.lengths)
    fitting = np.where(sizes <= target / 2, sizes, 0)  # many copies can make a group too large
    fitting[np.cumsum(fitting) - fitting // 2 > target] = 0
    if target and not fitting.any() and not cutter.anchors and np.count_nonzero(sizes) > 1:
        smallest = np.where(sizes, sizes, sizes.max() + 1).argmin()
        fitting[smallest] = sizes[smallest]
    return fitting


def _copy(source: IO[bytes], target: IO[bytes], tokens: int) -> None:
    for start in range(0, 2 * tokens, COPY_BYTES):
        target.write(source.read(min(COPY_BYTES, 2 * tokens - start)))
