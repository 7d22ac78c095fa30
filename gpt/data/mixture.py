"""Which dataset each of a run's sequences comes from. That follows from its position alone."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Count = TypeVar("Count", int, Indices)

FINEST = 2**20  # a larger denominator could overflow, times a position


def interleave(positions: Indices, weights: Sequence[float]) -> Iterator[tuple[Indices, Indices]]:
    """For each dataset: which of the `positions` are its own, and its how-manieth those are.

    The first takes its share at even intervals, the second its share of what is left, and so on. So
    in any stretch, each count is within a few sequences of its share.
    """
    rows = np.arange(len(positions))
    for share in _shares_of_the_rest(weights):
        before, after = _taken(positions, share), _taken(positions + 1, share)
        is_own = after > before
        yield rows[is_own], before[is_own]
        rows, positions = rows[~is_own], (positions - before)[~is_own]


def counts(sequences: int, weights: Sequence[float]) -> list[int]:
    """How many of the first `sequences` each dataset has."""
    taken: list[int] = []
    for share in _shares_of_the_rest(weights):
        taken.append(_taken(sequences - sum(taken), share))
    return taken


def _shares_of_the_rest(weights: Sequence[float]) -> Iterator[Fraction]:
    for index, weight in enumerate(weights):
        rest = sum(map(Fraction, weights[index:]))
        yield (Fraction(weight) / (rest or 1)).limit_denominator(FINEST)


def _taken(positions: Count, share: Fraction) -> Count:
    return (2 * positions * share.numerator + share.denominator) // (2 * share.denominator)
