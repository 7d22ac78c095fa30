"""The second half of `gptlab prepare`: share the spooled documents between the two token files.

The first groups of passages are held out, in that order. So text that is there twice goes one way,
any stretch of the validation file is a sample of the corpus, and the memory needed does not depend
on how many documents there are.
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
    cutter = Cutter.of(spool, tokenizer, total, target := fraction * total)
    if (sizes := _held_out(cutter, target)).sum() < target / 2:
        sizes = _held_out(cutter := cutter.by_position(), target)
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


def _held_out(cutter: Cutter, target: float) -> Numbers:
    """The tokens of each of the first groups. Those that many copies have made too large stay."""
    sizes = np.zeros(GROUPS, np.int64)
    for block in cutter.passages():
        np.add.at(sizes, block.groups, block.lengths)
    fitting = np.where(sizes <= target / 2, sizes, 0)
    fitting[np.cumsum(fitting) - fitting // 2 > target] = 0
    if target and not fitting.any() and not cutter.anchors and np.count_nonzero(sizes) > 1:
        smallest = np.where(sizes, sizes, sizes.max() + 1).argmin()
        fitting[smallest] = sizes[smallest]
    return fitting


def _copy(source: IO[bytes], target: IO[bytes], tokens: int) -> None:
    for start in range(0, 2 * tokens, COPY_BYTES):
        target.write(source.read(min(COPY_BYTES, 2 * tokens - start)))
