"""When a study looks at its results, and what it pays for looking more than once.

The boundaries are those of Wang and Tsiatis (1987), and the intervals the repeated confidence
intervals of Jennison and Turnbull (1989). Each look's t statistic enters as the z score of the same
p-value. With so few seeds the tables for z scores would be too lax, so the boundaries' height comes
from a seeded simulation of t statistics.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

ALPHA, POWER = 0.05, 0.8
DELTA = 0.4  # the boundaries' shape: 0 is O'Brien and Fleming's, and 0.5 Pocock's
NULL_PATHS, POWER_PATHS = 2**18, 2**14
CAUTION = 1.5  # three standard errors of a count's root: the simulation errs on the safe side

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class InterimAnalyses:
    """After each number of seeds from `first` to `last`. A fixed design has one look."""

    first: int
    last: int

    @property
    def counts(self) -> range:
        return range(self.first, self.last + 1)

    @property
    def is_sequential(self) -> bool:
        return self.first < self.last

    def weight(self, count: int) -> float:
        return (count / self.last) ** (0.5 - DELTA)

    def critical_t(self, count: int, alpha: float = ALPHA) -> float:
        """Noise alone passes this at some look with the chance `alpha`."""
        if self.is_sequential:
            beyond = (math.sqrt(alpha * NULL_PATHS) - CAUTION) ** 2
            height = _null_scores(self)[-max(1, int(beyond))]
            alpha = 2 * special.ndtr(-height / self.weight(count))
        return -float(special.stdtrit(count - 1, alpha / 2))

    def p_value(self, t: float, count: int) -> float:
        """The least `alpha` at which `t` is beyond the critical value."""
        tail = float(special.stdtr(count - 1, -abs(t)))
        if not self.is_sequential:
            return 2 * tail
        score, null = -special.ndtri(tail) * self.weight(count), _null_scores(self)
        beyond = NULL_PATHS - np.searchsorted(null, score)
        simulated = min(1, (math.sqrt(beyond) + CAUTION) ** 2 / NULL_PATHS)
        # Beyond the simulation's reach, the sum over the looks is the closer bound.
        summed = 2 * special.ndtr(-score / np.array([*map(self.weight, self.counts)])).sum()
        return float(min(simulated, summed))

    def detectable(self, comparisons: int) -> float:
        """The least difference, in deviations of one, that is found four times in five."""
        least = np.full(POWER_PATHS, np.inf)
        for count, mean, error in _paths(self, POWER_PATHS):
            least = np.minimum(least, self.critical_t(count, ALPHA / comparisons) * error - mean)
        return float(np.quantile(least, POWER))


def _paths(looks: InterimAnalyses, paths: int) -> Iterator[tuple[int, Floats, Floats]]:
    """At each look: the number of values of pure noise, their mean, and its standard error."""
    random, (total, squares) = np.random.default_rng(0), np.zeros((2, paths))
    for count in range(1, looks.last + 1):
        values = random.standard_normal(paths)
        total, squares = total + values, squares + values**2
        if count >= looks.first:
            variance = (squares - total**2 / count).clip(min=1e-300) / (count - 1)
            yield count, total / count, np.sqrt(variance / count)


@functools.cache
def _null_scores(looks: InterimAnalyses) -> Floats:
    """The highest weighted z score that each of many studies of pure noise reaches, in order."""
    highest, z = np.zeros(NULL_PATHS), np.linspace(0, 7, 281)
    for count, mean, error in _paths(looks, NULL_PATHS):
        t = -special.stdtrit(count - 1, special.ndtr(-z))
        highest = np.maximum(highest, np.interp(abs(mean) / error, t, z) * looks.weight(count))
    return np.sort(highest)
