"""Divergence is a result, and a spike is not divergence."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.processes import gptlab, run_ranks
from support.runs import (
    assert_same_run,
    metrics,
    report,
    saved_steps,
    snapshot,
    train,
    train_args,
    weights,
    write_dataset,
)

from gpt.inference.loading import load_model
from gpt.optim.optimizer import OptimizerWrapper
from gpt.records.divergence import DivergenceWatch
from gpt.records.metrics import StepMetrics
from gpt.training.trainer import Trainer

LEARNING = [10.9 - 0.07 * step for step in range(100)]


def diverged_at(losses):
    watch = DivergenceWatch(50_257, patience=30)
    rest = dict.fromkeys(["tokens", "learning_rate", "tokens_per_second", "seconds"], 1)
    for step, loss in enumerate(losses, 1):
        watch.observe(StepMetrics(step=step, loss=loss, grad_norm=loss, **rest))
        if watch.diverged_at:
            return watch.diverged_at, step
    return None


@pytest.mark.parametrize("level", [math.nan, math.inf, 500, 10.8])
def test_a_loss_that_stays_lost_is_divergence(level):
    assert diverged_at(LEARNING + [level] * 100) == (101, 130)


def test_a_model_that_never_learns_has_diverged_only_far_above_its_start():
    assert diverged_at([10.9] * 300) is None
    assert diverged_at([10.9] * 5 + [40] * 100) == (6, 35)


@pytest.mark.parametrize("seed", range(20))
def test_spikes_that_recover_end_nothing(seed):
    rng, losses = random.Random(seed), list(LEARNING)
    for _ in range(10):
        losses += [rng.choice([math.nan, 12, 1e6])] * rng.randint(1, 25)
        losses += [4] * rng.randint(40, 80)
    assert diverged_at(losses) is None


def test_no_norm_really_diverges_where_its_layernorm_twin_trains():
    settings = {"model__n_layers": 8, "train__learning_rate": 0.05, "train__tokens": 128 * 100}
    train("twin", **settings).ok()
    assert report("twin")["test_loss"] < 3.2

    result = train("run", model__norm_type="no_norm", **settings).ok(3)
    facts = report("run")
    assert (facts["status"], facts["test_loss"]) == ("diverged", None)
    assert f"diverged at step {facts['diverged_at']}" in result.out
    assert facts["steps"] < facts["diverged_at"] + 40
    before = snapshot("run")
    train("run", model__norm_type="no_norm", **settings).ok(3)
    assert snapshot("run") == before


def poison_the_weights_at_step_25():
    step = Trainer.train_step

    def poisoned(self, at, *rest):
        if at.number == 25 and self.world.rank == 1:
            self.model.final_norm.weight.data[0] = math.nan
        return step(self, at, *rest)

    Trainer.train_step = poisoned


@pytest.mark.charts
def test_nan_weights_stop_every_rank_and_the_last_good_checkpoint_stays():
    command = train_args("run", train__tokens=128 * 200, train__keep_checkpoints=1)
    run_ranks(2, *command, status=3, before=poison_the_weights_at_step_25)
    assert (report("run")["diverged_at"], report("run")["skipped_steps"]) == (25, 30)
    assert metrics("run", "loss")[24:] == [None] * 30
    assert saved_steps("run") == [20]
    saved = load_file("run/checkpoints/latest/model.safetensors")
    assert all(tensor.isfinite().all() for tensor in saved.values())
    assert Path("run/loss.png").exists()


def raised(scalars, amount):
    return scalars | {"loss": scalars["loss"] + amount}


def test_a_lull_in_a_divergence_does_not_push_out_the_last_good_checkpoint(monkeypatch):
    step = Trainer.train_step

    def wild(self, at, *rest):
        return raised(step(self, at, *rest), 100 * (at.number >= 15 and at.number % 10 != 0))

    monkeypatch.setattr(Trainer, "train_step", wild)
    train("run", train__tokens=128 * 99, train__keep_checkpoints=1, train__keep_best=False).ok(3)
    assert (report("run")["diverged_at"], saved_steps("run")) == (15, [10, report("run")["steps"]])
    assert load_model("run").manifest.step == 10


def test_an_fp16_overflow_is_a_skipped_step_and_the_scale_is_saved(monkeypatch):
    train("run", "--stop-after", 4, train__precision="fp16").ok()
    before, step = weights("run"), OptimizerWrapper.step

    def overflowing(self, *args):
        if self.scaler.enabled:  # the checks at the start have an updater of their own
            self.parameters["head.weight"].grad[0, 0] = torch.inf
        return step(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(OptimizerWrapper, "step", overflowing)
        train("run", "--stop-after", 5, train__precision="fp16").ok()
    assert weights("run") == before
    train("run", train__precision="fp16").ok()
    assert (report("run")["status"], report("run")["skipped_steps"]) == ("completed", 1)
    assert load_file("run/checkpoints/latest/optimizer.safetensors")["scaler.scale"] == 2**15


def test_a_loss_that_is_coming_back_is_given_time():
    assert diverged_at(LEARNING + [16 * 0.995**step for step in range(200)]) is None
    assert diverged_at(LEARNING + [max(20, 90 - step) for step in range(200)])[0] == 101


def meeting_harder_text(steps, hard_steps, hard):
    """A run that learns a short cycle, and then for some steps reads `hard(count)` in its place."""
    tokens = np.arange(128 * steps + 1) % 7
    tokens[128 * hard_steps.start : 128 * hard_steps.stop] = hard(128 * len(hard_steps))
    settings = write_dataset("hard", tokens, np.arange(3000) % 7)
    return settings | {"data__shuffle": False, "train__tokens": 128 * steps}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hard_steps", [range(81, 100), range(98, 100), range(40, 90)])
def test_harder_text_is_no_divergence(hard_steps, seed):
    def noise(count):
        return np.random.default_rng(seed).integers(7, 257, count)

    train("run", **meeting_harder_text(100, hard_steps, noise), train__seed=seed).ok()
    assert max(metrics("run", "loss")[hard_steps.start :]) > math.log(257)
    assert (report("run")["status"], saved_steps("run")[-1]) == ("completed", 100)


@pytest.mark.parametrize("steps", [1, 2, 9, 25])
def test_a_run_that_ends_blown_up_has_diverged_and_keeps_its_finite_weights(steps):
    train("run", train__learning_rate=100, train__tokens=128 * steps, train__weight_decay=0).ok(3)
    assert (report("run")["status"], report("run")["test_loss"]) == ("diverged", None)
    assert saved_steps("run") == [steps]
    gptlab("export", "run", "--out", "out").refused("diverged at step", f"step-{steps:08}")


def test_a_run_that_learns_but_ends_worse_than_guessing_says_so():
    settings = write_dataset("other", np.arange(9000) % 7, 100 + np.arange(3000) % 7)
    assert "worse than guessing" in train("run", **settings, train__tokens=128 * 60).ok().out
    assert metrics("run", "loss")[-1] < 1 < math.log(257) < report("run")["test_loss"]
    assert "worse than guessing" in Path("run/report.md").read_text()


def test_more_patience_carries_on_from_where_it_was_stopped(monkeypatch):
    step = Trainer.train_step

    def spike(self, at, *rest):
        return raised(step(self, at, *rest), 100 * (15 <= at.number < 50))

    monkeypatch.setattr(Trainer, "train_step", spike)
    settings = {"train__tokens": 128 * 70}
    assert "--set train.divergence_patience=300" in train("run", **settings).ok(3).out
    train("run", **settings, train__divergence_patience=10).ok(3)
    settings["train__divergence_patience"] = 300
    assert "Resuming from step 44" in train("run", **settings).ok().err
    train("patient", **settings).ok()
    assert_same_run("run", "patient")


def test_a_run_that_is_stopped_while_it_diverges_gets_the_unbroken_runs_verdict(monkeypatch):
    step = Trainer.train_step

    def lost(self, at, *rest):
        return raised(step(self, at, *rest), 100 * (at.number >= 5))

    monkeypatch.setattr(Trainer, "train_step", lost)
    settings = {"train__divergence_patience": 8}
    train("run", "--stop-after", 9, **settings).ok()
    train("run", **settings).ok(3)
    assert (report("run")["diverged_at"], report("run")["steps"]) == (5, 12)
