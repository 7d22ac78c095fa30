"""The benchmark's arithmetic and plumbing. Nothing here depends on how fast the machine is."""

import json
from pathlib import Path

import pytest
import torch
from support.processes import gptlab, torchrun
from support.reference import as_transformers, random_ids, random_model
from support.runs import strict_json

from gpt.bench import compare
from gpt.bench.peer import PeerTrainer
from gpt.bench.timing import Timing, matmul_rate
from gpt.config import load_config
from gpt.model.build import flops_per_token
from gpt.training.device import Device
from gpt.training.step import OutOfMemoryError, Trainer
from gpt.training.world import join_world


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
        peer, ours = PeerTrainer(config, world), Trainer(model, config, world)
        peer.objective.model.load_state_dict(as_transformers(model).state_dict())
        for trainer in (peer, ours):
            trainer.step(1, batch, 1.0)
    ids = random_ids(2, 16)
    torch.testing.assert_close(peer.objective.model(ids).logits, model(ids), atol=2e-3, rtol=0)


@pytest.fixture
def turns(monkeypatch):
    """Scripted timings in place of processes. Returns who was timed, in order."""
    order = []

    def scripted(function, config, is_peer, *_):
        if function is matmul_rate:
            return 1e9
        compiled = config.train.compile is True
        order.append(("peer" if is_peer else "ours", compiled))
        if config.train.microbatch_size == 8 and config.train.seed == 0:
            raise OutOfMemoryError("Out of memory")
        seconds = (4 - compiled if is_peer else 2) * 8 / config.train.microbatch_size
        device = Device(torch.device("cpu"), "scripted", "fp32", compiled, 0)
        return Timing(device, [seconds] * 3, seconds + 9, 500 if is_peer else 200)

    monkeypatch.setattr(compare, "_apart", scripted)
    return order


def test_sides_take_turns_and_the_faster_peer_is_the_yardstick(turns):
    rows = strict_json(gptlab("bench", "tiny", "--vs", "transformers", "--json").ok().out)["rows"]
    assert turns == [("ours", False), ("peer", False), ("peer", True)] * 2
    assert rows[0]["tokens_per_second"] == 64
    assert rows[0]["matmul_share"] == pytest.approx(
        64e-9 * flops_per_token(load_config("tiny").model)
    )
    assert (rows[0]["speed_vs_peer"], rows[0]["memory_vs_peer"]) == pytest.approx((1.5, 0.4))
    assert [row["compile_seconds"] for row in rows] == pytest.approx([0, 0, 9])


def test_a_sweep_finds_the_fastest_that_fits(turns):
    out = gptlab("bench", "tiny", "--set=train.seed=0", "--sweep=train.microbatch_size").ok().out
    assert "train.microbatch_size=8: Out of memory" in out
    assert "Fastest: train.microbatch_size=4" in out
    gptlab("bench", "tiny", "--sweep=train.seed").refused("needs its values")
    gptlab("bench", "tiny", "--sweep=model.norm_type=rms").refused("model.norm_type")
