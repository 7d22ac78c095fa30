"""The commands as functions, in a notebook's conditions."""

import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import Command
from support.runs import assert_same_run, report, train

import gpt
from gpt.training.trainer import Trainer


def test_the_functions_give_what_the_commands_do():
    train("command", train__seed=3).ok()
    result = gpt.train("tiny.yaml", "datasets", overrides={"train.seed": 3})
    assert_same_run("runs/tiny", "command")
    assert result.test_loss == report("command")["test_loss"]
    gpt.train({"extends": "tiny", "train": {"seed": 3}}, Path("datasets"), run_dir="mapping")
    gpt.train(result.config, "datasets", run_dir="config", overrides=["train.keep_best=false"])
    assert_same_run("mapping", "command")
    assert_same_run("config", "command")
    assert gpt.evaluate("runs/tiny", "datasets/tiny").test_loss == result.test_loss


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_they_do_in_half_precision_too_even_inside_the_callers_autocast(precision):
    train("command", train__precision=precision, train__tokens=640).ok()
    overrides = {"train.precision": precision, "train.tokens": 640}
    for folder, is_nested in (("plain", False), ("nested", True)):
        with torch.autocast("cpu") if is_nested else nullcontext():
            result = gpt.train("tiny", "datasets", run_dir=folder, overrides=overrides)
            assert gpt.evaluate(folder, "datasets/tiny").test_loss == result.test_loss
            assert torch.is_autocast_enabled("cpu") == is_nested
        assert_same_run(folder, "command")


def test_they_raise_where_a_command_prints_a_message():
    with pytest.raises(gpt.UserError, match=r"Did you mean train\.seed"):
        gpt.train("tiny", "datasets", overrides={"train.sed": 1})
    with pytest.raises(gpt.UserError, match="neither a folder"):
        gpt.load("no/such/folder")
    with pytest.raises(gpt.UserError, match="neither a file"):
        gpt.run_study("nothing", "datasets")
    gpt.register("norm", "broken")(lambda width, eps: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gpt.train("tiny", "datasets", overrides={"model.norm_type": "broken"})


def global_settings():
    return [
        torch.get_deterministic_debug_mode(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.get_float32_matmul_precision(),
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        dict(os.environ),
    ]


def test_they_neither_change_global_settings_nor_depend_on_them(started, monkeypatch):
    wide = {"model.emb_dim": 256, "train.tokens": 256}
    gpt.train("tiny", "datasets", run_dir="plain", overrides=wide)
    Path("s.yaml").write_text("base: tiny\nseeds: [1]\nbaseline: a\narms: {a: {}}")
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    torch.utils.deterministic.fill_uninitialized_memory = True
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = global_settings()
            gpt.train("tiny", "datasets", run_dir="odd", overrides=wide)
            gpt.evaluate(gpt.load("odd"), "datasets/tiny")
            assert gpt.run_study("s", "datasets").is_finished
            assert global_settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    assert_same_run("odd", "plain")


def test_calls_from_several_threads_give_what_they_give_one_after_another():
    def losses(folder, seed):
        overrides = {"train.seed": seed, "model.drop_rate": 0.1, "train.tokens": 1280}
        result = gpt.train("tiny", "datasets", run_dir=f"{folder}/{seed}", overrides=overrides)
        return result.test_loss, gpt.evaluate(f"{folder}/{seed}", "datasets/tiny").test_loss

    before = global_settings()
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(losses, ["threads"] * 3, range(3)))
    assert global_settings() == before
    assert together == [losses("alone", seed) for seed in range(3)]


def test_an_interrupt_saves_and_then_reaches_the_caller(monkeypatch):
    step = Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda *a: signal.raise_signal(signal.SIGINT) or step(*a)
    )
    with pytest.raises(KeyboardInterrupt):
        gpt.train("tiny", "datasets")
    assert (report("runs/tiny")["status"], report("runs/tiny")["steps"]) == ("stopped", 1)


def test_importing_gpt_loads_neither_torch_nor_pydantic():
    script = "import sys, gpt; sys.exit(bool({'torch', 'pydantic'} & sys.modules.keys()))"
    Command(sys.executable, "-c", script).wait().ok()


def test_a_study_refuses_a_patch_that_its_runs_would_not_have(monkeypatch):
    Path("s.yaml").write_text("base: tiny\nbaseline: a\narms: {a: {}}\nseeds: [1]")
    monkeypatch.setattr(gpt.FeedForward, "forward", lambda self, x: x)
    with pytest.raises(gpt.UserError, match=r"FeedForward\.forward, which your code has patched"):
        gpt.run_study("s", "datasets")
