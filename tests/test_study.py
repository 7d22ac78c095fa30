"""Studies and comparisons, from their files to their verdicts."""

import json
import signal
from pathlib import Path

import pytest
import torch
from scipy import stats
from support.processes import Forked, gptlab
from support.runs import report, snapshot, strict_json, train, wait_for_step

from gpt.config.shipped import STUDIES, shipped
from gpt.study.design import load_study
from gpt.study.launch import share_out


def write(arms="{a: {}, b: {model.norm_type: pytorch_rmsnorm}}", seeds="[1, 2, 3]", more=""):
    Path("s.yaml").write_text(f"base: tiny\nseeds: {seeds}\nbaseline: a\narms: {arms}\n{more}")


def study(*options):
    return gptlab("study", "s", "datasets", "--out", "out", *options)


def arms():
    return strict_json(Path("out/study.json").read_text())["arms"]


def losses(arm):
    return [run["test_loss"] for run in arms()[arm]["runs"]]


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
    for picture in ("differences.png", "loss-by-tokens.png", "loss-by-time.png"):
        assert f"]({picture})" in Path("out/report.md").read_text()
        assert Path("out", picture).exists()

    write("{a: {}, b: {train.learning_rate: 2e-4}}")
    study().refused("train.learning_rate was 0.0001", "--out")


def test_diverged_crashed_and_incomparable_arms_are_shown_as_such(started):
    boom = "boom: {model.norm_type: no_norm, train.learning_rate: 1e3}"
    write(f"{{a: {{}}, {boom}, crash: {{}}, far: {{data.test.start: 2000}}}}")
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


def test_a_grid_is_chosen_on_validation_loss_and_never_on_test_loss(started):
    write("{a: {}, b: {train.learning_rate: 1e-3}}", "[1, 2]")
    with Path("s.yaml").open("a") as file:
        file.write("grid: {train.learning_rate: [1e-4, 4e-3]}\ngrid_seeds: 1")
    study().ok()
    assert len(started) == 5
    assert [point["chosen"] for point in arms()["a"]["grid"]] == [False, True]

    loser = Path("out", arms()["a"]["grid"][0]["runs"][0]["folder"], "report.json")
    loser.write_text(json.dumps(json.loads(loser.read_text()) | {"test_loss": 0.1}))
    study().ok()
    assert [point["chosen"] for point in arms()["a"]["grid"]] == [False, True]


def test_an_arms_name_stays_text(started):
    write("{a: {}, '../../_$x^$|<b>': {}}", "[1]")
    study().ok()
    assert len(list(Path("out/runs").glob("*/seed-1/report.json"))) == 2
    assert r"| ../../\_\$x^\$\|\<b\> |" in Path("out/report.md").read_text()


@pytest.mark.slow
def test_real_runs_side_by_side_are_interrupted_and_continued():
    write(seeds="[1]", more="set: {train.tokens: 25600}")
    command = ["study", "s", "datasets", "--out", "out", "--parallel=2"]
    first = Forked(*command)
    wait_for_step("out/runs/a/seed-1", 3)
    first.signal(signal.SIGTERM)
    assert "same command again" in first.wait().ok(1).out
    assert arms()["a"]["runs"][0]["status"] == "stopped"
    gptlab(*command).ok()
    assert report("out/runs/a/seed-1")["resumed"]
    assert losses("b") == [report("out/runs/b/seed-1")["test_loss"]] != [None]


def test_real_runs_go_under_torchrun():
    write("{a: {}}", "[1]")
    study("--nproc-per-node=2").ok()
    assert report("out/runs/a/seed-1")["ranks"] == 2


def test_runs_side_by_side_get_their_own_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    assert [place["CUDA_VISIBLE_DEVICES"] for place in share_out(2, 2, True)] == ["7,5", "3,1"]


def test_arms_share_the_baselines_budget_unless_they_set_one():
    write(
        "{a: {}, b: {model.n_layers: 1}, c: {train.tokens: 99}}",
        more="set: {train.tokens: chinchilla}",
    )
    budgets = [cells[0].config.train.tokens for cells in load_study("s", Path()).arms.values()]
    assert budgets == [20 * 42_240, 20 * 42_240, 99]


def test_an_arm_can_extend_another_config_and_keeps_the_budget():
    write("{a: {}, b: {extends: quickstart-modern}}", more="set: {train.batch_size: 4}")
    (cell,) = load_study("s", Path()).arms["b"]
    train = cell.config.train
    assert (train.optimizer, train.batch_size, train.tokens) == ("muon", 4, 2560)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"arms": "{a: {}, b: {model.norm_typ: x}}"}, ["arm b", "model.norm_type?"]),
        ({"arms": "{a: {}, b: {model.norm_type: rms}}"}, ["arm b", "model.norm_type"]),
        ({"arms": "{a: {}, b: {train.tokens: 1e9}}"}, ["Arm b", "too few tokens"]),
        ({"arms": "{aa: {}}"}, ["baseline", "Did you mean aa?"]),
        ({"seeds": "[1, 1]"}, ["twice"]),
        ({"seeds": "5"}, ["seeds", "list"]),
        ({"more": "margn: 1"}, ["Did you mean margin?"]),
        ({"more": f"grid: {{train.weight_decay: {list(range(999))}}}"}, ["2,000 runs"]),
    ],
)
def test_a_bad_study_is_refused_before_its_first_run(content, words):
    write(**content)
    study().refused(*words)
    assert not Path("out").exists()


@pytest.mark.parametrize("name", shipped(STUDIES))
def test_every_shipped_study_has_a_dry_run(name):
    out = gptlab("study", name, "nowhere", "--dry-run").ok().out
    assert all(word in out for word in ("Runs", "Tokens", "Disk"))


def test_report_ranks_runs_only_on_the_same_test():
    train("slow", train__learning_rate=1e-4).ok()
    train("fast").ok()
    train("far", data__test__start=2000).ok()
    ranked = gptlab("report", "slow", "fast").ok().out
    assert ranked.index("fast") < ranked.index("slow")
    assert f"{report('fast')['test_loss']:.6f}" in Path("comparison/report.md").read_text()
    mixed = gptlab("report", "slow", "fast", "far").ok().out
    assert mixed.index("slow") < mixed.index("fast") < mixed.index("Not ranked")
    gptlab("report", "slow", "datasets").refused("no report.json")
    gptlab("report", "slow", "--out", "fast").refused("overwritten")
