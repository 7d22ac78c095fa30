"""Grids: which point is chosen, on which seeds, and how far a grid is extended."""

import math
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.runs import assert_close_runs, metrics, train
from support.studies import (
    arms,
    edit_report,
    skip_pictures,  # noqa: F401
    study,
    write,
)

from gpt.study.design import load_study
from gpt.study.procedure import replay
from gpt.study.trials import Outcome
from gpt.study.tuning import most_new_points, tune


def tuned(grid, loss, more=""):
    """`loss` takes the tuned values, and gives None for a run that diverges."""

    def of(trial):
        value = loss(*map(float, trial.variant.tuned.values()))
        return Outcome("diverged") if value is None else Outcome("completed", value, value)

    write("{a: {}}", more=f"grid: {{{grid}}}\n{more}")
    design = load_study("s", Path())
    return tune(design, design.variants, SimpleNamespace(of=of, can_run=lambda variant: True))


@pytest.mark.parametrize(
    ("grid", "target", "added", "is_inside"),
    [
        ("train.learning_rate: [1e-3, 2e-3]", 4e-3, "0.004 0.008", True),
        ("train.learning_rate: [4e-3, 1e-3]", 2e-4, "0.00025 6.25e-05", True),
        ("train.learning_rate: [1e-3, 2e-3]", 1, "0.004 0.008 0.016", False),
        ("train.learning_rate_scale: [1, 2]", 0.5, "0.5 0.25", True),
        ("train.weight_decay: [0, 0.1]", 0, "", True),
        ("train.weight_decay: [0, 0.1]", 0.2, "0.2 0.4", True),
        ("train.adam_beta2: [0.9, 0.99]", 0.998, "0.999 0.9999", True),
        ("train.batch_size: [2, 4]", 0, "1", True),
        ("train.decay_fraction: [0.5, 1]", 1, "", True),
        ("model.n_heads: [8, 16]", 99, "32", False),
        ("model.emb_dim: [16, 32]", 99, "", False),
        ("train.tokens: [1e3, 2e3]", 1e9, "", False),
    ],
)
def test_a_grid_is_extended_until_its_best_point_is_inside(grid, target, added, is_inside):
    tuning = tuned(grid, lambda value: abs(value - target))
    assert " ".join(str(*variant.tuned.values()) for variant in tuning.variants[2:]) == added
    assert (not tuning.edges) == is_inside


def test_a_grid_on_which_all_diverges_is_extended_downwards():
    tuning = tuned("train.learning_rate: [2, 1]", lambda rate: None if rate > 0.3 else 1 / rate)
    assert (tuning.best.config.train.learning_rate, tuning.edges) == (0.25, [])


@pytest.mark.parametrize("crashed_rate", [1, 2, 4])
def test_a_crashed_run_neither_decides_its_grid_nor_holds_up_other_arms(crashed_rate):
    def of(trial):
        rate = trial.variant.config.train.learning_rate
        if (trial.variant.arm, rate, trial.seed) == ("b", crashed_rate, 1001):
            return Outcome("crashed")
        noise = random.Random(trial.name).random() if trial.seed > 1000 else (-1) ** trial.seed
        loss = 9 * abs(rate - 2) + noise * (trial.variant.arm != "a") + trial.seed / 100
        return Outcome("completed", loss, loss)

    write("{a: {}, b: {train.learning_rate: [1, 2, 4]}, c: {}}", "{min: 2, max: 5}")
    design = load_study("s", Path())
    found = replay(design, design.rungs[""], SimpleNamespace(of=of, can_run=lambda variant: True))
    seeds = {arm: [t.seed for t in found.needed_trials() if t.variant.arm == arm] for arm in "bc"}
    assert seeds == {"b": [1001, 1002] * 3, "c": [1, 2, 3, 4, 5]}
    assert "grid crashed" in found.contrasts["b"].doubt


@pytest.mark.parametrize("seed", range(5))
def test_a_grid_of_two_keys_never_grows_past_what_a_dry_run_counts(seed):
    x, y = (random.Random(seed + k).uniform(-4, 5) for k in (0, 9))
    grid = "train.learning_rate: [1, 2], train.weight_decay: [1, 2, 4]"
    tuning = tuned(grid, lambda a, b: math.hypot(math.log2(a) - x, math.log2(b) - y))
    assert len(tuning.variants) <= 6 + sum(most_new_points(tuning.variants[:6], 3))
    assert tuning.edges or [*map(float, tuning.best.tuned.values())] == [
        2 ** round(x),
        2 ** round(y),
    ]


def test_a_point_is_chosen_by_validation_loss_on_seeds_that_are_not_tested(started):
    grid = "grid: {train.learning_rate: [1e-4, 1e-2, 1]}\ngrid_seeds: 1"
    write("{a: {}, b: {train.learning_rate: 1e-3}}", "[1, 1001]", grid)
    study().ok()
    points = arms()["a"]["grid"]
    assert len(started) == 7
    assert [point["chosen"] for point in points] == [False, True, False]
    assert {run["seed"] for point in points for run in point["runs"]} == {1002}

    edit_report(f"out/{points[0]['runs'][0]['folder']}", test_loss=0.1)
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("1e-2", "0.01"))
    study().ok()
    assert len(started) == 7
    assert [point["chosen"] for point in arms()["a"]["grid"]] == [False, True, False]


def test_an_arm_that_ends_at_its_grids_edge_gets_no_verdict(started):
    write(
        "{a: {}, b: {train.learning_rate: [1e-5, 2e-5]}}", more="grid_seeds: 1\ngrid_extensions: 1"
    )
    assert "8 to 9 to do" in study("--dry-run").ok().out
    assert "at the grid's edge" in study().ok().out
    assert len(started) == 9
    assert (arms()["b"]["interval"][0] > 0.5, arms()["b"]["verdict"]) == (True, "undecided")

    write(
        "{a: {}, b: {train.learning_rate: [1e-5, 2e-5]}}",
        more="grid_seeds: 1\nset: {train.adam_beta1: 0.1}",
    )
    study().refused("adam_beta1")


def test_one_factor_moves_every_rate_and_all_are_logged():
    rates = {"learning_rate": 0.004, "embedding_learning_rate": 0.1, "muon_learning_rate": 0.02}
    muon = {"train__optimizer": "muon"}
    train("listed", **muon, **{f"train__{key}": rate / 2 for key, rate in rates.items()}).ok()
    whole = {f"train__{key}": rate for key, rate in rates.items()}
    train("scaled", **muon, **whole, train__learning_rate_scale=0.5).ok()
    assert_close_runs("scaled", "listed")
    peaks = {"embeddings": 0.05, "gains and biases, head": 0.002, "matrices": 0.01}
    assert metrics("scaled", "learning_rates")[0] == peaks
