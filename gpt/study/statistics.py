"""Paired comparisons. A difference is an arm's loss minus the baseline's, for one seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

from gpt.study.sequential import ALPHA, POWER, InterimAnalyses

MAX_SEEDS = 1000

Verdict = Literal["better", "worse", "equivalent", "changed nothing", "undecided", "diverged"]


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float]
    p_value: float
    deviation: float
    count: int


def estimate(differences: Sequence[float], looks: InterimAnalyses | None = None) -> Estimate:
    """The mean of two or more differences, with its 95% t interval and two-sided p-value."""
    mean, deviation = float(np.mean(differences)), float(np.std(differences, ddof=1))
    count = len(differences)
    if deviation == 0:  # as between two arms that compute the very same
        return Estimate(mean, (mean, mean), float(mean == 0), 0, count)
    error, looks = deviation / count**0.5, looks or InterimAnalyses(count, count)
    reach, p_value = looks.critical_t(count) * error, looks.p_value(mean / error, count)
    return Estimate(mean, (mean - reach, mean + reach), p_value, deviation, count)


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected so that the chance of any false finding among them stays below ALPHA."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return corrected.clip(max=1).tolist()


def verdict(found: Estimate, corrected_p: float, margin: float) -> Verdict:
    """A difference that is real but surely within the margin is no reason to change anything."""
    if -margin < found.interval[0] and found.interval[1] < margin:
        return "equivalent"
    if corrected_p < ALPHA:
        return "better" if found.mean < 0 else "worse"
    return "undecided"


def seeds_needed(found: Estimate, margin: float, comparisons: int) -> int | None:
    """Seeds for an 80% chance of a verdict of any kind, if the mean and spread so far are true."""
    counts = range(found.count + 1, MAX_SEEDS + 1)
    return next((n for n in counts if _chance(found, margin, comparisons, n) >= POWER), None)


def _chance(found: Estimate, margin: float, comparisons: int, count: int) -> float:
    """Averaged over the spreads that `count` seeds may show."""
    looks, error = InterimAnalyses(count, count), found.deviation / count**0.5
    shown = error * np.sqrt(special.chdtri(count - 1, (np.arange(100) + 0.5) / 100) / (count - 1))
    # A mean is undecided between these two sizes, on either side of zero.
    high = looks.critical_t(count, ALPHA / comparisons) * shown
    low = (margin - looks.critical_t(count) * shown).clip(0, high)
    undecided = sum(
        special.ndtr((high - mean) / error) - special.ndtr((low - mean) / error)
        for mean in (found.mean, -found.mean)
    )
    return 1 - float(np.mean(undecided))
