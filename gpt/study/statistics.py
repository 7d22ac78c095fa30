"""The paired t test, corrected for several arms and for looking at the results more than once.

The sequential boundaries are those of Wang and Tsiatis (1987), and the intervals are the repeated
confidence intervals of Jennison and Turnbull (1989). Each t statistic is converted to the z score
with the same p-value. Published tables for z scores are too lax for so few seeds, so the height of
the boundaries comes from a seeded simulation.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy  # loads scipy.stats, which takes most of a second, only when it is used
from numpy.typing import NDArray

ALPHA = 0.05
POWER = 0.8
MAX_SEEDS = 1000
DELTA = 0.4  # the boundaries' shape: 0 is O'Brien and Fleming's, and 0.5 is Pocock's
NULL_STUDIES = 2**18
POWER_STUDIES = 2**14
# The square root of a simulated count has a standard error of 0.5. We allow for three of those.
SAFETY = 1.5

Floats = NDArray[np.float64]
Verdict = Literal["better", "worse", "equivalent", "changed nothing", "undecided", "diverged"]


@dataclass(frozen=True)
class InterimAnalyses:
    """A look at the results after each number of seeds from `first` to `last`."""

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

    def p_value(self, t: float, count: int) -> float:
        """The smallest `alpha` at which `t` is beyond the critical value."""
        tail = float(scipy.stats.t.sf(abs(t), count - 1))
        if not self.is_sequential:
            return 2 * tail
        score = scipy.stats.norm.isf(tail) * self.weight(count)
        higher = NULL_STUDIES - np.searchsorted(_null_scores(self), score)
        simulated = (math.sqrt(higher) + SAFETY) ** 2 / NULL_STUDIES
        # For p-values too small to simulate, Bonferroni's sum over the looks is the tighter bound.
        weights = np.array([self.weight(n) for n in self.counts])
        bonferroni = 2 * scipy.stats.norm.sf(score / weights).sum()
        return float(min(1, simulated, bonferroni))

    def detectable(self, comparisons: int) -> float:
        """The smallest difference, in standard deviations, that is found four times in five."""
        smallest = np.full(POWER_STUDIES, np.inf)
        for count, mean, error in _simulate_noise(self, POWER_STUDIES):
            boundary = critical_t(self, count, ALPHA / comparisons) * error
            smallest = np.minimum(smallest, boundary - mean)
        return float(np.quantile(smallest, POWER))


@functools.cache
def critical_t(looks: InterimAnalyses, count: int, alpha: float = ALPHA) -> float:
    """The boundary at `count` seeds. Noise crosses one at some look with probability `alpha`."""
    tail = alpha / 2
    if looks.is_sequential:
        crossings = int((math.sqrt(alpha * NULL_STUDIES) - SAFETY) ** 2)
        height = _null_scores(looks)[-max(1, crossings)]
        tail = scipy.stats.norm.sf(height / looks.weight(count))
    return float(scipy.stats.t.isf(tail, count - 1))


def _simulate_noise(looks: InterimAnalyses, studies: int) -> Iterator[tuple[int, Floats, Floats]]:
    """At each look: the number of seeds, and each study's mean and standard error."""
    random = np.random.default_rng(0)
    total, squares = np.zeros((2, studies))
    for count in range(1, looks.last + 1):
        values = random.standard_normal(studies)
        total += values
        squares += values**2
        if count >= looks.first:
            variance = (squares - total**2 / count).clip(min=1e-300) / (count - 1)
            yield count, total / count, np.sqrt(variance / count)


@functools.cache
def _null_scores(looks: InterimAnalyses) -> Floats:
    """The highest weighted z score of each of many studies of pure noise, sorted."""
    highest = np.zeros(NULL_STUDIES)
    z = np.linspace(0, 7, 281)
    for count, mean, error in _simulate_noise(looks, NULL_STUDIES):
        t = scipy.stats.t.isf(scipy.stats.norm.sf(z), count - 1)
        highest = np.maximum(highest, np.interp(abs(mean) / error, t, z) * looks.weight(count))
    return np.sort(highest)


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float]
    p_value: float
    deviation: float
    count: int


def estimate(differences: Sequence[float], looks: InterimAnalyses | None = None) -> Estimate:
    """The mean of two or more differences, with its 95% t interval and two-sided p-value."""
    count = len(differences)
    mean = float(np.mean(differences))
    deviation = float(np.std(differences, ddof=1))
    if deviation == 0:
        return Estimate(mean, (mean, mean), float(mean == 0), 0, count)
    looks = looks or InterimAnalyses(count, count)
    error = deviation / count**0.5
    half_width = critical_t(looks, count) * error
    p_value = looks.p_value(mean / error, count)
    return Estimate(mean, (mean - half_width, mean + half_width), p_value, deviation, count)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction, which keeps the chance of any false finding among them below ALPHA."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return corrected.clip(max=1).tolist()


def verdict(found: Estimate, corrected_p: float, margin: float) -> Verdict:
    """Equivalence comes first: a real difference within the margin is too small to matter."""
    low, high = found.interval
    if -margin < low and high < margin:
        return "equivalent"
    if corrected_p < ALPHA:
        return "better" if found.mean < 0 else "worse"
    return "undecided"


def seeds_needed(found: Estimate, margin: float, comparisons: int) -> int | None:
    """Seeds for an 80% chance of any verdict, if the mean and deviation so far are true."""
    for count in range(found.count + 1, MAX_SEEDS + 1):
        if _chance_of_verdict(found, margin, comparisons, count) >= POWER:
            return count
    return None


def _chance_of_verdict(found: Estimate, margin: float, comparisons: int, count: int) -> float:
    """Averaged over 100 quantiles of the standard error that `count` seeds may show."""
    looks = InterimAnalyses(count, count)
    error = found.deviation / count**0.5
    quantiles = (np.arange(100) + 0.5) / 100
    observed = error * np.sqrt(scipy.stats.chi2.isf(quantiles, count - 1) / (count - 1))
    # A mean is undecided if its absolute value is between `low` and `high`.
    high = critical_t(looks, count, ALPHA / comparisons) * observed
    low = (margin - critical_t(looks, count) * observed).clip(0, high)
    cdf = scipy.stats.norm.cdf([high, low, -low, -high], found.mean, error)
    return 1 - float(np.mean(cdf[0] - cdf[1] + cdf[2] - cdf[3]))
