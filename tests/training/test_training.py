"""A run computes what a plain loop computes, however its batch is shared out."""

import math
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from support.processes import ROOT, Command, gptlab, run_ranks, torchrun
from support.reference import as_transformers
from support.runs import (
    assert_close_runs,
    assert_same_run,
    metrics,
    report,
    saved_steps,
    train,
    train_args,
)
from torch.nn import functional as F

from gpt.config import load_config
from gpt.config.shipped import shipped
from gpt.inference.loading import load_model
from gpt.optim.schedule import Schedule


@pytest.mark.parametrize("name", [name for name in shipped() if "rmsnorm" in name])
def test_the_reference_configs_share_the_published_schedule(name):
    config = load_config(name)
    plan = Schedule.of(config)
    assert (plan.steps, plan.tokens, plan.warmup_steps) == (33_165, 3_260_252_160, 1_658)
    rates = {1: 1.4e-3 / 1658, 829: 7e-4, 1658: 1.4e-3, 33_165: 1.4e-4}
    rates[10_000] = 1.4e-4 + 1.26e-3 * math.cos(math.pi / 2 * 8342 / 31_507) ** 2
    for step, rate in rates.items():
        assert config.train.learning_rate * plan.lr_factor(step) == pytest.approx(rate, 1e-12)
    assert config.train.checkpoint_interval == (10 if "no-norm" in name else 617)
    assert (config.data.test.start, config.data.test.tokens) == (50_000_000, 19_660_800)
    assert (config.data.shuffle, config.train.device) == (False, "cuda")


def test_each_reference_config_has_its_norm_and_differs_in_nothing_else():
    norms = ["handrolled_layernorm", "pytorch_layernorm", "handrolled_rmsnorm", "pytorch_rmsnorm"]
    configs = [load_config(name) for name in shipped() if "rmsnorm" in name]
    assert [config.model.norm_type for config in configs] == [*norms, "no_norm"]
    assert all(configs[0].differences(c).keys() == {"model.norm_type"} for c in configs[1:])


def windows(file, start, count):
    tokens = torch.from_numpy(load_file(f"datasets/tiny/{file}.safetensors")["tokens"].astype(int))
    return tokens[start:].unfold(0, 17, 16)[:count]


@pytest.mark.parametrize(
    "switches", [{}, {"model__tie_weights": True, "model__qkv_bias": True, "model__init": "gpt2"}]
)
def test_twenty_steps_match_a_plain_loop_over_transformers(switches):
    settings = {"data__shuffle": False, "train__clipping_max_norm": 0.7, **switches}
    settings |= {"train__warmup_fraction": 0.2, "train__weight_decay": 0.3}
    train("run", "--stop-after", 0, **settings).ok()
    peer = as_transformers(load_model("run/checkpoints/latest").model)
    train("run", **settings).ok()

    def loss_of(batch):
        return F.cross_entropy(peer(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())

    optimizer = torch.optim.AdamW(peer.parameters(), weight_decay=0.3)
    losses, norms = [], []
    for step, batch in enumerate(windows("train", 0, 160).split(8), 1):
        decayed = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 4) / 16))
        optimizer.param_groups[0]["lr"] = 4e-3 * (step / 4 if step <= 4 else decayed)
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(peer.parameters(), 0.7).item())
        optimizer.step()

    assert max(norms) > 0.7
    assert metrics("run", "loss") == pytest.approx(losses, abs=1e-4)
    assert metrics("run", "grad_norm") == pytest.approx(norms, 1e-3)
    test_loss = loss_of(windows("validation", 1000, 64)).item()
    assert report("run")["test_loss"] == pytest.approx(test_loss, abs=1e-4)


def test_one_rank_accumulation_and_torchrun_agree():
    launch = torchrun(ROOT / "ddp_train.py", *train_args("ranks", train__microbatch_size=2)[1:])
    train("whole").ok()
    train("singly", train__microbatch_size=1).ok()
    train("halves", train__microbatch_size=5).ok()
    assert launch.wait().ok().out.count("Test loss") == 1
    assert report("ranks")["ranks"] == 2
    for run in ("singly", "halves", "ranks"):
        assert_close_runs(run, "whole")


def test_equal_runs_write_the_same_bytes():
    for run in ("first", "second"):
        train(run, model__drop_rate=0.1).ok()
    assert_same_run("first", "second")


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.02), ("fp16", 0.003)])
def test_half_precision_stays_close_to_fp32(precision, tolerance):
    train("exact").ok()
    train("half", train__precision=precision).ok()
    assert metrics("half", "loss") != metrics("exact", "loss")
    assert_close_runs("half", "exact", tolerance)


@pytest.mark.parametrize("sequences", [1, 3])
def test_held_out_loss_is_exact_with_few_sequences_for_the_ranks(sequences):
    slices = {"data__validation__tokens": 16 * sequences, "data__test__tokens": 16 * sequences}
    train("alone", **slices).ok()
    run_ranks(2, *train_args("shared", **slices))
    assert report("shared")["test_tokens"] == 16 * sequences
    for key in ("val_loss", "test_loss"):
        assert report("shared")[key] == pytest.approx(report("alone")[key], abs=1e-5)


@pytest.mark.charts
def test_the_run_folder_is_the_record():
    result = gptlab("train", "tiny", "datasets").ok()
    run = Path("runs/tiny")
    assert re.search(r"step 1/20  loss 5\.\d+  [\d,]+ tokens/s  .* left", result.err)
    assert all(word in result.out for word in ("Test loss", "Samples", "runs/tiny/report.md"))
    assert metrics(run, "tokens") == [128 * step for step in range(1, 21)]
    assert [i + 1 for i, loss in enumerate(metrics(run, "val_loss")) if loss] == [10, 20]
    assert saved_steps(run) == [10, 20]
    facts = {"status": "completed", "steps": 20, "tokens": 2560, "test_tokens": 1024, "mfu": None}
    assert facts.items() <= report(run).items()
    for chart in ("loss.png", "grad_norm.png", "learning_rate.png"):
        assert chart in (run / "report.md").read_text()
        assert (run / chart).read_bytes().startswith(b"\x89PNG")

    gptlab("train", run / "config.yaml", "datasets", "--run-dir", "again").ok()
    assert_same_run("again", run)


def test_a_runs_name_stays_text_in_its_report():
    train("[a](b) <i>*|$x$", "--stop-after", 1).ok()
    title = Path("[a](b) <i>*|$x$/report.md").read_text().splitlines()[0]
    assert title == r"# \[a\](b) \<i\>\*\|\$x\$"


def test_a_batch_that_ranks_cannot_share_is_refused_with_sizes_that_work():
    run_ranks(2, *train_args("run", train__batch_size=7), status=2).refused("6 or 8")


def test_dry_run_needs_no_data_and_no_gpu():
    out = gptlab("train", "8xa100m40-rmsnorm-4-pytorch-rmsnorm", "nowhere", "--dry-run").ok().out
    assert all(fact in out for fact in ("162,990,336", "33,165", "3,260,252,160", "1,658", "GiB"))
    assert not Path("nowhere").exists()


def test_help_loads_no_torch():
    script = "import sys, gpt.cli; sys.exit('torch' in sys.modules)"
    Command(sys.executable, "-c", script).wait().ok()
    assert "train" in gptlab("--help").ok().out


@pytest.mark.slow
def test_the_quickstart_learns():
    Command(sys.executable, ROOT / "ddp_train.py", "quickstart", "datasets").wait().ok()
    assert report("runs/quickstart")["test_loss"] < 2.4
