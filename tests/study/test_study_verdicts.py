"""Verdicts and notes of studies that really train."""

import shutil

import pytest
from scipy import stats
from support.runs import snapshot, train
from support.studies import (
    arms,
    edit_report,
    losses,
    skip_pictures,  # noqa: F401
    study,
    write,
)


def test_verdicts_are_paired_and_only_what_is_new_runs(started):
    slow = "b: {train.learning_rate: 1e-4}"
    write(f"{{a: {{}}, {slow}}}", "[1]")
    study().ok()
    assert (arms()["b"]["verdict"], arms()["b"]["interval"]) == (None, None)

    before = snapshot("out/runs")
    write(f"{{a: {{}}, {slow}}}", more="control: true")
    assert "worse" in study().ok().out
    assert len(started) == len(set(started)) == 9
    assert before.items() <= snapshot("out/runs").items()

    theirs, b = stats.ttest_rel(losses("b"), losses("a")), arms()["b"]
    assert b["interval"] == pytest.approx(list(theirs.confidence_interval()))
    assert b["p_value"] == pytest.approx(2 * theirs.pvalue)
    assert b["difference"] == pytest.approx(b["mean"] - arms()["a"]["mean"])
    assert b["speed"]["pairs"] == 3
    assert arms()["rounding-control"]["verdict"] == "equivalent"
    assert losses("rounding-control") != losses("a")

    write("{a: {}, b: {train.learning_rate: 2e-4}}")
    study().refused("train.learning_rate was 0.0001", "--out")


def test_diverged_crashed_and_incomparable_arms_are_shown_as_such(started):
    boom = "boom: {model.norm_type: no_norm, train.learning_rate: 1e3}"
    write(f"{{a: {{}}, {boom}, crash: {{train.nudge: true}}, far: {{data.test.start: 2000}}}}")
    out = study().ok(1).out
    assert all(
        note in out for note in ("3 of 3 runs diverged", "1 of 3 runs crashed", "2 of 3 seeds")
    )
    assert [run["status"] for run in arms()["crash"]["runs"]] == [
        "completed",
        "crashed",
        "completed",
    ]
    summary = {name: (arm["verdict"], arm["mean"] is None) for name, arm in arms().items()}
    assert summary["boom"] == ("diverged", True)
    assert summary["crash"] == ("undecided", True)
    assert (summary["far"], arms()["far"]["difference"]) == ((None, False), None)


def test_seeds_are_added_only_to_arms_without_a_verdict(started):
    far, near = "far: {train.learning_rate: 1e-4}", "near: {train.nudge: true}"
    write(f"{{a: {{}}, {far}, {near}}}", "{min: 3, max: 5}", "margin: 1e-12")
    study().ok()
    counts = {name: (len(arm["runs"]), arm["verdict"]) for name, arm in arms().items()}
    assert counts == {"a": (5, None), "far": (3, "worse"), "near": (5, "undecided")}
    assert len(started) == 13
    plain = stats.ttest_rel(losses("near"), losses("a")).confidence_interval()
    assert arms()["near"]["interval"][0] < plain.low < plain.high < arms()["near"]["interval"][1]

    before = arms()
    shutil.rmtree("out/runs/a/seed-4")
    assert "of which 12 are finished" in study().ok().err
    assert [arm["interval"] for arm in arms().values()] == [a["interval"] for a in before.values()]


def test_a_setting_without_effect_is_said_to_have_changed_nothing(started):
    idle = "b: {model.rotary_base: 500}, c: {train.muon_learning_rate: [0.1, 0.2]}"
    write(f"{{a: {{}}, {idle}}}", "{min: 2, max: 9}", "grid_seeds: 1")
    assert "train.muon_learning_rate changed nothing in its grid" in study().ok().out
    assert [arm["verdict"] for arm in arms().values()] == [None, *["changed nothing"] * 2]
    assert len(started) == 8


def test_skipped_steps_are_said_and_too_many_allow_no_verdict(started):
    write("{a: {}, b: {train.learning_rate: 1e-4}}")
    study().ok()
    for skipped, verdict in ((1, "worse"), (13, "undecided")):
        edit_report("out/runs/b/seed-2", skipped_steps=skipped)
        assert f"up to {skipped} of 20" in study().ok().out
        assert arms()["b"]["verdict"] == verdict


def test_runs_that_repeat_each_other_give_no_verdict(started):
    train("parent").ok()
    write("{a: {}, b: {train.learning_rate: 0}}", more="set: {train.init_from: parent}")
    assert "no replicates" in study().ok().out
    assert (arms()["b"]["verdict"], arms()["b"]["p_value"]) == (None, None)
