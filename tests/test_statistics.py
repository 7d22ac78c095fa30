"""Verdicts keep their error rates, by seeded simulation."""

import numpy as np
import pytest
from scipy import stats

from gpt.study.statistics import estimate, holm, seeds_needed, verdict


def test_an_estimate_is_scipys_paired_t_test():
    arm, baseline = np.random.default_rng(0).normal(3.5, 0.02, (2, 6))
    ours, theirs = estimate(arm - baseline), stats.ttest_rel(arm, baseline)
    assert ours.interval == pytest.approx(tuple(theirs.confidence_interval()))
    assert ours.p_value == pytest.approx(theirs.pvalue)


@pytest.mark.parametrize("seeds", [2, 5])
def test_intervals_cover_the_truth_95_times_in_100(seeds):
    samples = np.random.default_rng(seeds).normal(0.03, 0.019, (3000, seeds))
    covered = [low < 0.03 < high for low, high in (estimate(row).interval for row in samples)]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.012)


def test_four_equal_arms_are_called_different_in_at_most_5_studies_of_100():
    false_findings = []
    for baseline, *arms in np.random.default_rng(0).normal(3.5, 0.019, (2000, 5, 5)):
        found = [estimate(arm - baseline) for arm in arms]
        verdicts = {verdict(e, p, 1e-9) for e, p in zip(found, holm([e.p_value for e in found]))}
        false_findings.append(verdicts != {"undecided"})
    assert 0.02 < np.mean(false_findings) <= 0.05


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
    assert holm([0.6, 0.7]) == [1, 1]


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ([-0.05, -0.06, -0.055], "better"),
        ([0.05, 0.06, 0.055], "worse"),
        ([0.001, 0.0011, 0.0012], "equivalent"),
        ([0, 0, 0], "equivalent"),
        ([0.05, -0.03, 0.01], "undecided"),
    ],
)
def test_verdicts(differences, expected):
    found = estimate(differences)
    assert verdict(found, found.p_value, 0.01) == expected


def test_the_seeds_needed_give_a_verdict_about_four_times_in_five():
    found = estimate([0.05, -0.03, 0.01, 0.06, 0.01])
    count = seeds_needed(found, 0.01, comparisons=1)
    samples = np.random.default_rng(0).normal(found.mean, found.deviation, (4000, count))
    assert np.mean(stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05) == pytest.approx(
        0.8, abs=0.04
    )
