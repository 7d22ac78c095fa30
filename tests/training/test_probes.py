"""Probes measure what they say, and change nothing. Neither does a nudge, beyond one ulp."""

from pathlib import Path

import pytest
import torch
from support.processes import run_ranks
from support.reference import as_transformers, random_ids, random_model
from support.runs import assert_same_run, metrics, train_args
from torch.nn import functional as F

from gpt.config.loading import read_settings
from gpt.data.batches import Batch
from gpt.training.callbacks import probe
from gpt.training.spec import resolve


def test_a_probe_matches_transformers_hidden_state_and_gradient():
    model, batch = random_model(qkv_bias=True), random_ids(3, 17)
    peer = as_transformers(model)
    output = peer(batch[:, :-1], output_hidden_states=True)
    F.cross_entropy(output.logits.mT, batch[:, 1:]).backward()
    x = output.hidden_states[1].detach()
    gradient = torch.cat([p.grad.flatten() for p in peer.transformer.h[0].parameters()])

    first = probe(model, Batch.from_sequences(batch))[0]
    assert first.rms == pytest.approx(x.norm().item() / x.numel() ** 0.5, 1e-4)
    assert first.mean_over_rms == pytest.approx(
        (x.sum(-1).abs() / x.norm(dim=-1)).mean().item() / 32**0.5, 1e-4
    )
    assert first.grad_norm == pytest.approx(gradient.norm().item(), 1e-4)


@pytest.mark.charts
def test_probes_are_recorded_and_charted_and_change_no_byte():
    run_ranks(2, *train_args("plain", model__drop_rate=0.1))
    run_ranks(2, *train_args("probed", model__drop_rate=0.1, train__probe_interval=7))
    assert_same_run("probed", "plain")
    assert {i + 1: len(p) for i, p in enumerate(metrics("probed", "probes")) if p} == {7: 2, 14: 2}
    assert Path("probed/probes.png").exists()
    assert not Path("plain/probes.png").exists()


def test_a_nudge_moves_each_weight_to_a_neighbouring_float():
    plain, nudged = (
        resolve(read_settings("tiny", [f"train.nudge={on}"])).initial_model() for on in (0, 1)
    )
    for before, after in zip(plain.parameters(), nudged.parameters()):
        steps = after.detach().view(torch.int32) - before.detach().view(torch.int32)
        assert torch.equal(steps.abs(), (before != 0).int())
