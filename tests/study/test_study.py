"""Studies and comparisons, from their files to their verdicts."""

import csv
import re
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from scipy import stats
from support.processes import Forked, gptlab
from support.runs import report, snapshot, strict_json, train, wait_for_step
from support.studies import arms, edit_report, losses, study, write

from gpt.study.design import load_study
from gpt.study.launch import LocalLauncher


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
    slots = LocalLauncher(2, 2, on_gpus=True).free_slots
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["7,5", "3,1"]


def test_arms_share_the_baselines_budget_unless_they_set_one():
    write(
        "{a: {}, b: {model.n_layers: 1}, c: {train.tokens: 99}}",
        more="set: {train.tokens: chinchilla}",
    )
    budgets = [
        variants[0].config.train.tokens for variants in load_study("s", Path()).rungs[""].values()
    ]
    assert budgets == [20 * 42_240, 20 * 42_240, 99]


def test_an_arm_can_extend_another_config_and_keeps_the_budget():
    write("{a: {}, b: {extends: quickstart-modern}}", more="set: {train.batch_size: 4}")
    (variant,) = load_study("s", Path()).rungs[""]["b"]
    train = variant.config.train
    assert (train.optimizer, train.batch_size, train.tokens) == ("muon", 4, 2560)
    assert "not its config's 512,000" in study("--dry-run").ok().err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"arms": "{a: {}, b: {model.norm_typ: x}}"}, ["arm b", "model.norm_type?"]),
        ({"arms": "{a: {}, b: {model.norm_type: rms}}"}, ["arm b", "model.norm_type"]),
        ({"arms": "{a: {}, b: {train.tokens: 1e9}}"}, ["Arm b", "too few tokens"]),
        ({"arms": "{aa: {}}"}, ["baseline", "Did you mean aa?"]),
        ({"seeds": "[1, 1]"}, ["twice"]),
        ({"seeds": "5"}, ["seeds", "list"]),
        ({"seeds": "{min: 1, max: 5}"}, ["seeds.min"]),
        ({"seeds": "{min: 6, max: 5}"}, ["seeds.min", "seeds.max"]),
        ({"seeds": "{maks: 5}"}, ["Did you mean max?"]),
        ({"arms": "{a: {}, b: {train.seed: 7}}"}, ["arm b", "no replicates"]),
        ({"more": "grid: {train.seed: [1, 2]}"}, ["grid", "no replicates"]),
        ({"more": "set: {train.batch_size: 0}"}, ["train.batch_size"]),
        ({"more": "ladder: {x: {}}"}, ["ladder", "2"]),
        ({"more": "ladder: {x: {}, y: {model.norm_type: dyt}}"}, ["rung y", "arm b"]),
        ({"more": "ladder: {x: {}, y: {train.adam_beta1: 0}}"}, ["same compute"]),
        ({"more": "grid: {train.learning_rate: [2e-3, 0.002]}"}, ["once"]),
        ({"more": "grid: {model.context_length: [8, 16]}"}, ["contexts"]),
        ({"more": "margn: 1"}, ["Did you mean margin?"]),
        ({"more": f"grid: {{train.weight_decay: {list(range(999))}}}"}, ["2,000 runs"]),
    ],
)
def test_a_bad_study_is_refused_before_its_first_run(content, words):
    write(**content)
    study().refused(*words)
    study("--dry-run").refused(*words)
    assert not Path("out").exists()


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


@pytest.mark.parametrize("more", ["", ", train.nudge: true"])
def test_seeds_that_would_change_nothing_are_refused(more):
    train("parent").ok()
    write(more=f"set: {{train.init_from: parent, data.shuffle: false{more}}}")
    study().refused("Arm a", "no replicates", "data.shuffle")


def test_runs_that_repeat_each_other_give_no_verdict(started):
    train("parent").ok()
    write("{a: {}, b: {train.learning_rate: 0}}", more="set: {train.init_from: parent}")
    assert "no replicates" in study().ok().out
    assert (arms()["b"]["verdict"], arms()["b"]["p_value"]) == (None, None)


def test_starting_weights_are_part_of_a_runs_identity(started):
    train("parent", "--stop-after", 10).ok()
    write("{a: {}}", "[1]", "set: {train.init_from: parent}")
    study().ok()
    train("child", "--stop-after", 5, train__init_from="parent").ok()
    train("parent").ok()

    pinned = "parent/checkpoints/step-00000010"
    train("child", train__init_from="parent").refused("other weights", pinned)
    write("{a: {}, b: {}}", "[1]", "set: {train.init_from: parent}")
    study().refused("other weights", pinned)
    study("--set", f"train.init_from={pinned}").ok()
    assert arms()["b"]["verdict"] == "changed nothing"
    shutil.rmtree(pinned)
    train("child", train__init_from="nowhere").refused("nowhere")
    train("child", train__init_from=pinned).ok()


def test_set_never_loses_in_silence(started):
    write(seeds="[1]", more="grid: {train.weight_decay: [0, 1e3]}\ngrid_seeds: 1")
    study("--set", "train.seed=5").refused("--set", "`seeds`")
    study("--set", "model.norm_type.name=dyt").refused("--set", "arm b")
    study().ok()
    before = snapshot("out")
    for options in ([], ["--dry-run"]):
        study("--set", "train.weight_decay=0.1", *options).refused("another grid", "--out")
        study("--set", "train.adam_beta1=0.5", *options).refused("adam_beta1", "--out")
    assert snapshot("out") == before


LADDER = """
ladder:
  wide: {model.emb_dim: 48, train.learning_rate: [1e-3, 3e-2, 1]}
  narrow: {model.emb_dim: 16, train.tokens: 1280}
grid_seeds: 1
"""


@pytest.mark.slow
def test_a_ladder_repeats_the_study_and_its_report_can_be_published(started, workspace):
    data = f"set: {{data.dataset: {workspace}/datasets/tiny}}"
    write("{a: {}, '=1+1': {train.weight_decay: 30}}", more=data + LADDER)
    assert "As compute grows" in study().ok().out
    result = strict_json(Path("out/study.json").read_text())
    narrow, wide = result["rungs"].values()
    assert list(result["rungs"]) == ["narrow", "wide"]
    assert narrow["flops"] < wide["flops"]
    assert (len(narrow["arms"]["a"]["grid"]), result["arms"]) == (0, wide["arms"])
    assert set(result["trends"]) == {"=1+1"}

    page = Path("out/report.md").read_text()
    for fact in (
        "depth 2, width 48",
        "1,280 tokens",
        "train.weight_decay=30",
        "SHA-256",
        "torch",
    ):
        assert fact in page
    pictures = re.findall(r"!\[.*\]\((.*)\.png\)", page)
    assert len(pictures) == 9
    for name in pictures:
        assert ElementTree.parse(f"out/{name}.svg").getroot().tag.endswith("svg")
    with Path("out/runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(started)
    assert {row["arm"] for row in rows} == {"a", "'=1+1"}
    assert all(
        float(row["val_loss"]) == report(f"out/{row['folder']}")["val_loss"]
        for row in rows
        if row["val_loss"]
    )
    assert not any(
        str(workspace) in Path("out", n).read_text() for n in ("report.md", "study.json")
    )

    train("alone").ok()
    out = gptlab("report", "out", "alone").ok().out
    assert all(word in out for word in ("out, narrow, a", "3 seeds", "alone", "Trend"))
    assert f"{narrow['arms']['a']['mean']:.6f}" in out
    for name in ("runs.csv", "ladder.svg"):
        Path("out", name).write_text(Path("out", name).read_text().replace("1", "2"))
        study().refused(name)
        Path("out", name).unlink()
    write("{a: {}}", more=data + LADDER)
    study().ok()
    assert not [*Path("out").glob("ladder.*"), *Path("out").rglob("differences.*")]
