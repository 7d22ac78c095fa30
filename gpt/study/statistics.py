"""Paired comparisons. A difference is an arm's loss minus the baseline's, for one seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

ALPHA, POWER = 0.05, 0.8
MAX_SEEDS = 1000

Verdict = Literal["better", "worse", "equivalent", "undecided", "diverged"]


@dataclass(frozen=True)
class Estimate:
    mean: float
    interval: tuple[float, float]
    p_value: float
    deviation: float
    count: int


def estimate(differences: Sequence[float]) -> Estimate:
    """The mean of two or more differences, with its 95% t interval and two-sided p-value."""
    mean, deviation = float(np.mean(differences)), float(np.std(differences, ddof=1))
    count = len(differences)
    if deviation == 0:  # as between two arms that compute the very same
        return Estimate(mean, (mean, mean), float(mean == 0), 0, count)
    error, t = deviation / count**0.5, stats.t(count - 1)
    reach = float(t.isf(ALPHA / 2) * error)
    p_value = float(2 * t.sf(abs(mean) / error))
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
    """Seeds in all for an 80% chance of a verdict, if the mean and spread seen so far are true."""
    counts = np.arange(found.count + 1, MAX_SEEDS + 1)
    errors, t = found.deviation / np.sqrt(counts), stats.t(counts - 1)
    differs = (t.isf(ALPHA / comparisons / 2) + t.ppf(POWER)) * errors < abs(found.mean)
    agrees = (t.isf(ALPHA / 2) + t.ppf(POWER)) * errors < margin - abs(found.mean)
    return next(iter(counts[differs | agrees].tolist()), None)
