"""A study's figures from given outcomes, against scipy and plain formulas. Nothing is trained."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from support.studies import write

from gpt.records.run_folder import RunFolder
from gpt.study.analysis import analyse
from gpt.study.contrast import ArmState, Contrast, judge
from gpt.study.design import load_study
from gpt.study.statistics import InterimAnalyses, estimate, seeds_needed
from gpt.study.tables import verdict_sections
from gpt.study.trials import Outcome
from gpt.study.tuning import Tuning

REPORT = RunFolder(Path(__file__).parents[1] / "stored/format-1-study/runs/a/seed-1").report()
BASELINE = np.array([3.0, 3.4, 3.1, 3.7])


def completed(loss, **changes):
    return Outcome("completed", loss, loss, REPORT.model_copy(update=changes))


def analysed(outcome_of):
    outcomes = SimpleNamespace(of=outcome_of, can_run=lambda variant: True)
    return analyse(load_study("s", Path()), outcomes)


def analysed_losses(seeds="[1, 2, 3, 4]", **losses):
    """Arm a is the baseline. A loss of None is a run that crashed."""

    def outcome_of(trial):
        loss = losses[trial.variant.arm][trial.seed - 1]
        return Outcome("crashed") if loss is None else completed(loss)

    write(str({arm: {} for arm in losses}), seeds)
    return analysed(outcome_of)


def seeds_column(result):
    return [row[1] for row in verdict_sections(result)[0].table[1:]]


def test_speed_and_time_are_geometric_means_of_the_arm_over_the_baseline():
    seconds = {"a": np.array([10, 12, 9]), "b": np.array([5, 3, 6])}
    tokens = {"a": 1000, "b": 3000}

    def outcome_of(trial):
        arm = trial.variant.arm
        own_seconds = seconds[arm][trial.seed - 1]
        return completed(BASELINE[trial.seed], train_seconds=own_seconds, tokens=tokens[arm])

    write("{a: {}, b: {}}")
    b = analysed(outcome_of).arms["b"]
    times = seconds["b"] / seconds["a"]
    for found, ratios in ((b.time, times), (b.speed, 3 / times)):
        interval = stats.ttest_1samp(np.log(ratios), 0).confidence_interval()
        assert found.value == pytest.approx(stats.gmean(ratios))
        assert found.interval == pytest.approx(np.exp(interval))


def test_runs_stay_paired_by_seed_when_one_is_missing():
    result = analysed_losses(a=BASELINE, b=[3.1, None, 3.3, 3.85])
    expected = stats.ttest_rel([3.1, 3.3, 3.85], BASELINE[[0, 2, 3]]).confidence_interval()
    b = result.arms["b"]
    assert b.interval == pytest.approx(tuple(expected))
    assert (b.verdict, b.p_value) == ("undecided", None)
    assert seeds_column(result) == ["4", "3"]


def test_an_arm_that_has_stopped_still_counts_in_holms_correction():
    equivalent = np.array([0.001, -0.001, 0.0001, 0])
    noisy = np.array([0.1, 0.3, 0.02, 0.25])
    seeds = "{min: 3, max: 4}"
    arms = analysed_losses(seeds, a=BASELINE, b=BASELINE + equivalent, c=BASELINE + noisy).arms
    assert (arms["b"].verdict, len(arms["b"].runs), len(arms["c"].runs)) == ("equivalent", 3, 4)
    uncorrected = estimate(noisy, InterimAnalyses(3, 4)).p_value
    assert arms["c"].p_value == pytest.approx(2 * uncorrected)


def test_the_seeds_needed_allow_for_the_other_undecided_arms():
    noisy = np.array([0.1, -0.05, 0.02, 0.06])
    arms = analysed_losses(
        a=BASELINE, b=BASELINE + noisy, c=BASELINE - noisy, far=BASELINE + 9 + noisy
    ).arms
    alone, of_two = (seeds_needed(estimate(noisy), 0.01, comparisons) for comparisons in (1, 2))
    assert arms["b"].seeds_needed == of_two > alone


def test_an_arm_whose_grid_crashed_shows_no_seeds():
    write("{a: {}, b: {train.learning_rate: [1, 2, 4]}}", "[1, 2]")
    result = analysed(lambda t: Outcome("crashed") if t.seed == 1001 else completed(t.seed))
    assert seeds_column(result) == ["2", "0"]


def test_a_grid_chooses_by_validation_loss_but_no_point_that_skips_too_many_steps():
    def outcome_of(trial):
        rate = trial.variant.config.train.learning_rate
        report = REPORT.model_copy(update={"skipped_steps": 10 if rate == 2 else 0})
        return Outcome("completed", val_loss=abs(rate - 2.4), test_loss=rate, report=report)

    write("{a: {train.learning_rate: [1, 2, 3, 4]}}")
    assert [point.chosen for point in analysed(outcome_of).arms["a"].grid].index(True) == 2


def test_a_contrast_can_weigh_more_than_two_arms():
    losses = np.random.default_rng(0).normal(3, 0.01, (4, 5)) + np.array([[0], [1], [0], [1]])
    arms = [ArmState(Tuning([], None), False, runs=list(map(completed, row))) for row in losses]
    main_effect = Contrast(dict(zip(arms, [-0.5, 0.5, -0.5, 0.5])))
    main_effect.measure(InterimAnalyses(5, 5), test_set=None)
    judge([main_effect], margin=0.01)
    expected = stats.ttest_rel(losses[1::2].mean(0), losses[::2].mean(0))
    assert main_effect.estimate.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert main_effect.p_value == pytest.approx(expected.pvalue)
    assert main_effect.verdict == "worse"
