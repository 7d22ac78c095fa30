"""What a study's file means, and which studies are refused."""

import shutil
from pathlib import Path

import pytest
from support.runs import snapshot, train
from support.studies import (
    arms,
    skip_pictures,  # noqa: F401
    study,
    write,
)

from gpt.study.design import load_study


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


@pytest.mark.parametrize("more", ["", ", train.nudge: true"])
def test_seeds_that_would_change_nothing_are_refused(more):
    train("parent").ok()
    write(more=f"set: {{train.init_from: parent, data.shuffle: false{more}}}")
    study().refused("Arm a", "no replicates", "data.shuffle")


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


def test_an_override_that_would_be_ignored_or_change_the_grid_is_refused(started):
    write(seeds="[1]", more="grid: {train.weight_decay: [0, 1e3]}\ngrid_seeds: 1")
    study("--set", "train.seed=5").refused("--set", "`seeds`")
    study("--set", "model.norm_type.name=dyt").refused("--set", "arm b")
    study().ok()
    before = snapshot("out")
    for options in ([], ["--dry-run"]):
        study("--set", "train.weight_decay=0.1", *options).refused("another grid", "--out")
        study("--set", "train.adam_beta1=0.5", *options).refused("adam_beta1", "--out")
    assert snapshot("out") == before
