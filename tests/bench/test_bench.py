"""The benchmark's arithmetic and plumbing. Nothing here depends on how fast the machine is."""

import json
import math
import os
import random
import re
import sys
from pathlib import Path

import pytest
import torch
from support.batches import take_step
from support.processes import ROOT, Command, gptlab, torchrun
from support.reference import as_transformers, random_ids, random_model
from support.runs import strict_json

from gpt.bench import compare, turns
from gpt.bench.peer import PeerTrainer
from gpt.bench.timing import Start, Turn
from gpt.config import load_config
from gpt.model.size import flops_per_token
from gpt.training.devices.device import Device
from gpt.training.devices.failures import OutOfMemoryError
from gpt.training.devices.world import join_world
from gpt.training.spec import RunSpec
from gpt.training.trainer import Trainer


@pytest.mark.slow
def test_under_torchrun_it_prints_json_alone_and_writes_a_trace():
    options = ["--rounds=1", "--seconds=0", "--trace=trace.json", "--json"]
    result = strict_json(torchrun("-m", "gpt", "bench", "tiny", *options).wait().ok().out)
    (row,) = result["rows"]
    assert result["ranks"] == 2
    assert 0 < row["spread"][0] <= row["tokens_per_second"] <= row["spread"][1]
    assert row["peak_memory_bytes"] > 2**20
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert "aten::_fused_adamw_" in {event.get("name") for event in events}


def test_the_peer_does_the_same_work():
    config = load_config("tiny", ["model.qkv_bias=true", "train.microbatch_size=4"])
    model, batch = random_model(qkv_bias=True), random_ids(8, 17)
    with join_world(config.train) as world:
        peer, ours = PeerTrainer(config, world), Trainer(model, RunSpec(config), world)
        peer.objective.model.load_state_dict(as_transformers(model).state_dict())
        peer.step(1, batch, 1.0)
        take_step(ours, 1, batch)
    ids = random_ids(2, 16)
    torch.testing.assert_close(peer.objective.model(ids).logits, model(ids), atol=2e-3, rtol=0)


@pytest.fixture
def order(monkeypatch):
    """Scripted timings in place of processes, on a machine whose speed drifts by a third."""
    order, rng = [], random.Random(0)

    class Scripted:
        def __init__(self, config, code, peer, trace):
            self.train, self.is_peer = config.train, bool(peer)
            self.compiled = config.train.compile is True
            self.precision = config.train.precision.replace("auto", "fp32")
            self.seconds = (4 - self.compiled if peer else 2) * 8 / config.train.microbatch_size
            self.seconds /= 2 if self.precision == "bf16" else 1

        def start(self):
            if self.train.microbatch_size == 8 and self.train.seed == 0:
                raise OutOfMemoryError("Out of memory")
            device = Device(torch.device("cpu"), "scripted", self.precision, self.compiled)
            return Start(device, self.train.microbatch_size, self.seconds + 9)

        def turn(self, steps):
            order.append("ours" if not self.is_peer else "compiled" if self.compiled else "eager")
            drift = 1 + 0.3 * math.sin(len(order) / 20) + rng.gauss(0, 0.02)
            factor = drift if self.train.seed == 1 else 1
            return Turn(self.seconds * factor, 500 if self.is_peer else 200)

        def close(self): ...

    monkeypatch.setattr(turns, "StepTimer", Scripted)
    monkeypatch.setattr(compare, "matmul_rate", lambda *_: 1e9)
    monkeypatch.setattr(compare, "has_bf16", lambda: False)
    return order


def against_the_peer(*options):
    return strict_json(gptlab("bench", "tiny", "--vs=transformers", "--json", *options).ok().out)


def test_the_rows_take_turns_and_ours_is_compared_with_the_faster_peer(order):
    result = against_the_peer("--seconds=12")
    sides, rows = ["ours", "eager", "compiled"], result["rows"]
    assert order == (sides + (sides + sides[::-1]) * 3) * 2
    assert rows[0]["tokens_per_second"] == 64
    assert rows[0]["matmul_share"] == pytest.approx(
        64e-9 * flops_per_token(load_config("tiny").model)
    )
    assert (rows[0]["speed_vs_peer"], rows[0]["memory_vs_peer"]) == pytest.approx((1.5, 0.4))
    assert [result["lead"], *result["lead_interval"]] == pytest.approx([1.5] * 3)
    assert [row["compile_seconds"] for row in rows] == pytest.approx([0, 0, 9])


def test_the_peer_gets_every_precision_that_we_might_use(order, monkeypatch):
    monkeypatch.setattr(compare, "has_bf16", lambda: True)
    result = against_the_peer()
    peers = {(row["precision"], row["compiled"]) for row in result["rows"][1:]}
    assert peers == {("fp32", False), ("fp32", True), ("bf16", False), ("bf16", True)}
    assert result["lead"] == pytest.approx(0.75)
    assert {row["precision"] for row in against_the_peer("--set=train.precision=fp32")["rows"]} == {
        "fp32"
    }


NANO = """
from types import SimpleNamespace as GPTConfig
from torch import nn

class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table = nn.Embedding(config.vocab_size, config.n_embd)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.table.weight = self.lm_head.weight

    def forward(self, ids, targets):
        logits = self.lm_head(self.table(ids))
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), targets.view(-1))
"""


def test_a_folder_with_nanogpts_interface_is_a_peer_with_our_shape(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("nano").mkdir()
    gptlab("bench", "tiny", "--vs=nano").refused("model.py", "transformers")
    Path("nano/model.py").write_text(NANO)
    config, batch = load_config("tiny"), random_ids(8, 17)
    with join_world(config.train) as world:
        peer = PeerTrainer(config, world, "nano")
        assert peer.step(1, batch, 1.0) > peer.step(2, batch, 1.0)
    del sys.modules["model"]
    assert [tuple(weight.shape) for weight in peer.parameters] == [(320, 32)] * 2


def test_the_lead_withstands_drift_and_its_interval_covers_the_truth(order):
    results = [against_the_peer("--set=train.seed=1") for _ in range(40)]
    assert [result["lead"] for result in results] == pytest.approx([1.5] * 40, 0.025)
    intervals = [result["lead_interval"] for result in results]
    assert sum(low < 1.5 < high for low, high in intervals) >= 36
    assert max(high - low for low, high in intervals) < 0.12


def test_every_row_of_a_sweep_meets_its_own_peers(order):
    rows = against_the_peer("--sweep=train.microbatch_size", "--sweep=train.seed=2,3")["rows"]
    assert [row["speed_vs_peer"] for row in rows[:8]] == pytest.approx([1.5] * 8)


def test_a_sweep_finds_the_fastest_that_fits(order):
    out = gptlab("bench", "tiny", "--set=train.seed=0", "--sweep=train.microbatch_size").ok().out
    assert "train.microbatch_size=8: Out of memory" in out
    assert "Fastest: train.microbatch_size=4" in out
    for without_values in ("train.seed", "train.seed=,"):
        gptlab("bench", "tiny", "--sweep", without_values).refused("needs its values")
    gptlab("bench", "tiny", "--sweep=model.norm_type=rms").refused("model.norm_type")


@pytest.mark.parametrize(
    ("key", "values"),
    [("train.compile", {"false", "true"}), ("train.optimizer", {"adamw", "muon"})],
)
def test_a_sweep_over_a_choice_needs_no_list(order, key, values):
    rows = strict_json(gptlab("bench", "tiny", "--sweep", key, "--json").ok().out)["rows"]
    assert {row["settings"][0] for row in rows} >= {f"{key}={value}" for value in values}


@pytest.mark.slow
def test_the_gpu_script_carries_on_past_a_failure_and_keeps_every_result():
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    Command(ROOT / "benchmarks/gpu.sh", "machine", "microbatch", env=env).wait().ok(1)
    results = Path("gpu-results.txt").read_text()
    assert re.search(r"machine: FAILED in \d+ s\nmicrobatch: FAILED", results)
    assert results.count("Error:") == 2
