"""Verdicts keep their error rates, by seeded simulation."""

import numpy as np
import pytest
from scipy import stats
from support.simulation import simulate

from gpt.study.analysis import trend
from gpt.study.results import ArmResult
from gpt.study.statistics import (
    Estimate,
    InterimAnalyses,
    critical_t,
    estimate,
    holm,
    seeds_needed,
    verdict,
)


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
        ([0.05, -0.03, 0.01], "undecided"),
        ([-0.002, -0.005, -0.008], "undecided"),  # only one end is within the margin
        ([0.002, 0.005, 0.008], "undecided"),
    ],
)
def test_verdicts(differences, expected):
    found = estimate(differences)
    assert verdict(found, found.p_value, 0.01) == expected


@pytest.mark.parametrize(
    ("mean", "deviation", "comparisons"),
    [(0.0059, 0.008, 9), (0, 0.02, 1), (0.022, 0.036, 1), (-0.01, 0.02, 3), (0.004, 0.015, 1)],
)
def test_the_seeds_needed_are_the_fewest_that_give_a_verdict_four_times_in_five(
    mean, deviation, comparisons
):
    def chance(count):
        samples = np.random.default_rng(0).normal(mean, deviation, (20_000, count))
        test = stats.ttest_1samp(samples, 0, axis=1)
        low, high = test.confidence_interval()
        return np.mean((test.pvalue < 0.05 / comparisons) | ((low > -0.01) & (high < 0.01)))

    count = seeds_needed(Estimate(mean, (0, 0), 1, deviation, 2), 0.01, comparisons)
    assert chance(count - 1) - 0.007 < 0.8 < chance(count) + 0.007
    assert count == 16 or mean != 0.0059


@pytest.mark.parametrize(
    "looks", [InterimAnalyses(2, 4), InterimAnalyses(3, 20), InterimAnalyses(10, 12)]
)
@pytest.mark.parametrize("alpha", [0.05, 0.01])
def test_noise_crosses_the_boundary_at_some_look_as_often_as_stated(looks, alpha):
    noise = np.random.default_rng(7).normal(0, 0.02, (40_000, looks.last))
    crossed = [
        abs(stats.ttest_1samp(noise[:, :n], 0, axis=1).statistic) > critical_t(looks, n, alpha)
        for n in looks.counts
    ]
    assert np.any(crossed, 0).mean() == pytest.approx(alpha, abs=3.5 * (alpha / 40_000) ** 0.5)
    for count in looks.counts:
        assert looks.p_value(critical_t(looks, count, alpha), count) == pytest.approx(alpha, 0.03)


def test_the_boundary_has_wang_and_tsiatiss_shape():
    counts = np.arange(3, 21)
    boundary = [critical_t(InterimAnalyses(3, 20), count) for count in counts]
    z = stats.norm.isf(stats.t.sf(boundary, counts - 1))
    assert z == pytest.approx(z[-1] * (counts / 20) ** (0.4 - 0.5))


@pytest.mark.parametrize("comparisons", [1, 4])
def test_the_detectable_difference_has_80_percent_power_by_the_noncentral_t(comparisons):
    effect = InterimAnalyses(6, 6).detectable(comparisons)
    critical = stats.t.isf(0.025 / comparisons, 5)
    assert stats.nct.sf(critical, 5, effect * 6**0.5) == pytest.approx(0.8, abs=0.01)


def assert_at_most(fraction, limit, studies):
    assert fraction <= limit + 2 * (limit / studies) ** 0.5


@pytest.mark.parametrize(
    "seeds", ["[1, 2, 3, 4]", pytest.param("{min: 2, max: 8}", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("effects", "grid"),
    [([0], True), ([0, 0, 0], True), ([0, 0, 0], False), ([0, 0.3, -0.3], False)],
)
def test_whole_studies_keep_their_error_rate_and_their_coverage(seeds, effects, grid):
    rates = "grid: {train.learning_rate: [1e-3, 2e-3, 4e-3, 8e-3, 16e-3]}" if grid else ""
    tally = simulate(effects, f"seeds: {seeds}\n{rates}", 1000)
    assert_at_most(tally.false_findings, 0.05, 1000)
    assert_at_most(1 - tally.coverage, 0.05, 1000)
    assert tally.false_findings > 0.02


def test_an_arm_at_the_margin_is_seldom_called_equivalent():
    tally = simulate([0.01, 0], "seeds: {min: 2, max: 12}", 1500, noise=0.003)
    assert_at_most(tally.equivalent[0], 0.025, 1500)
    assert tally.equivalent[1] > 0.9


@pytest.mark.parametrize(
    ("looks", "seeds"),
    [(InterimAnalyses(4, 4), "[1, 2, 3, 4]"), (InterimAnalyses(3, 10), "{min: 3, max: 10}")],
)
def test_the_detectable_difference_is_found_four_times_in_five(looks, seeds):
    effect = looks.detectable(1) * 0.019 * 2**0.5
    assert simulate([effect], f"seeds: {seeds}", 1500).found[0] == pytest.approx(0.8, abs=0.03)


def test_a_clear_difference_costs_few_runs():
    tally = simulate([0.2], "seeds: {min: 3, max: 20}", 200)
    assert (tally.found, tally.runs < 9) == ([1], True)


@pytest.mark.parametrize(
    ("rungs", "expected"),
    [
        ("better -9 -7, better -9 -6, better -8 -6", "holds"),
        ("equivalent -1 1, equivalent -1 1", "holds"),
        ("better -9 -7, undecided -5 5, worse 2 4", "flips"),
        ("better -9 -7, diverged", "flips"),
        ("better -9 -7, better -4 -2", "fades"),
        ("worse 2 9, equivalent -1 1", "fades"),
        ("worse 7 9, undecided -3 3", "fades"),
        ("equivalent -1 1, worse 2 4", "appears"),
        ("better -9 -7, undecided -8 3", "undecided"),
        ("undecided -9 2, better -9 -7", "undecided"),
    ],
)
def test_trends(rungs, expected):
    arms = [
        ArmResult(runs=[], notes=[], grid=[], verdict=word, interval=ends or None, p_value=0.5)
        for word, *ends in map(str.split, rungs.split(","))
    ]
    assert trend(arms) == expected
