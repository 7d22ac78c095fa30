"""Which dataset each of a run's sequences comes from. That follows from its position alone."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Count = TypeVar("Count", int, Indices)

MAX_DENOMINATOR = 2**20  # with a larger one, position * numerator could overflow


def interleave(positions: Indices, weights: Sequence[float]) -> Iterator[tuple[Indices, Indices]]:
    """For each dataset, yield the rows of `positions` that it fills, and its own sequence numbers.

    The first dataset takes its fraction at even intervals, the second its fraction of what is left,
    and so on. So in any stretch of a run, each is within a few sequences of its exact fraction.
    """
    rows = np.arange(len(positions))
    for fraction in _fractions_of_the_rest(weights):
        before = _taken(positions, fraction)
        is_own = _taken(positions + 1, fraction) > before
        yield rows[is_own], before[is_own]
        rows = rows[~is_own]
        positions = (positions - before)[~is_own]


def counts(sequences: int, weights: Sequence[float]) -> list[int]:
    """How many of the first `sequences` each dataset has."""
    taken: list[int] = []
    for fraction in _fractions_of_the_rest(weights):
        taken.append(_taken(sequences - sum(taken), fraction))
    return taken


def _fractions_of_the_rest(weights: Sequence[float]) -> Iterator[Fraction]:
    for index, weight in enumerate(weights):
        rest = sum(map(Fraction, weights[index:]))
        yield (Fraction(weight) / (rest or 1)).limit_denominator(MAX_DENOMINATOR)


def _taken(positions: Count, fraction: Fraction) -> Count:
    """positions * fraction, rounded to the nearest whole number."""
    return (2 * positions * fraction.numerator + fraction.denominator) // (2 * fraction.denominator)
