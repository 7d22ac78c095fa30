"""How AdamW and Muon move the weights, against PyTorch's own optimizers."""

import pytest
import torch
from support.processes import run_ranks
from support.reference import random_model
from support.runs import assert_close_runs, train, train_args

from gpt.config import load_config
from gpt.optim import muon
from gpt.optim.optimizer import OptimizerWrapper
from gpt.optim.schedule import Schedule
from gpt.training.devices.world import join_world


def changes(model, overrides, gradient, steps=1):
    """How far each weight moves under our optimizer, given `gradient(shape, step)`."""
    before = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    config = load_config("tiny", ["train.clipping_max_norm=null", *overrides]).train
    with join_world(config) as world:
        optimizer = OptimizerWrapper(model, config, world)
    for step in range(steps):
        for tensor in model.parameters():
            tensor.grad = gradient(tensor.shape, step)
        optimizer.step(1.0)
    return {name: tensor.detach() - before[name] for name, tensor in model.named_parameters()}


def noise(shape, step):
    return torch.randn(shape, generator=torch.Generator().manual_seed(step))


@pytest.mark.parametrize(("rate", "momentum", "decay"), [(0.02, 0.95, 0.5), (0.1, 0.3, 0.0)])
def test_muon_is_torchs_with_q_k_and_v_as_three_matrices(rate, momentum, decay):
    settings = {"muon_learning_rate": rate, "muon_momentum": momentum, "weight_decay": decay}
    overrides = ["train.optimizer=muon", *(f"train.{k}={v}" for k, v in settings.items())]
    ours = changes(random_model(), overrides, noise, 4)
    for name, start in random_model().blocks.named_parameters("blocks"):
        if start.ndim == 2:
            count = 3 if "qkv" in name else 1
            parts = [part.detach().clone().requires_grad_() for part in start.chunk(count)]
            theirs = torch.optim.Muon(parts, lr=rate, momentum=momentum, weight_decay=decay)
            for step in range(4):
                for part, gradient in zip(parts, noise(start.shape, step).chunk(count)):
                    part.grad = gradient
                theirs.step()
            wanted = torch.cat(parts) - start
            assert (ours[name] - wanted).norm() < 0.04 * wanted.norm()  # theirs rounds to bf16


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("betas", [(0.5, 0.999), (0.9, 0.6)])
def test_adamw_is_torchs_at_other_betas(betas, optimizer):
    overrides = [f"train.adam_beta{n}={beta}" for n, beta in enumerate(betas, 1)]
    ours = changes(random_model(), [*overrides, f"train.optimizer={optimizer}"], noise, 4)
    start = random_model().head.weight
    theirs = torch.optim.AdamW([weight := start.detach().clone()], 4e-3, betas)
    for step in range(4):
        weight.grad = noise(weight.shape, step)
        theirs.step()
    torch.testing.assert_close(ours["head.weight"], weight - start, atol=1e-6, rtol=0)


def test_orthogonalising_applies_its_polynomial_to_the_singular_values():
    matrix = noise((8, 20), 0).double()
    u, s, v = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(muon.orthogonalise(matrix[None], torch.float64)[0], u * s @ v)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_muon_skips_a_gradient_that_is_not_finite(bad):
    def with_a_bad_step(shape, step):
        return torch.full(shape, bad) if step == 1 else noise(shape, step // 2)

    skipping = changes(random_model(), ["train.optimizer=muon"], with_a_bad_step, 3)
    plain = changes(random_model(), ["train.optimizer=muon"], noise, 2)
    assert all(torch.equal(skipping[name], plain[name]) for name in plain)


def count_matrices():
    orthogonalise = muon.orthogonalise
    muon.orthogonalise = lambda x, *how: print("matrices", len(x)) or orthogonalise(x, *how)


def test_ranks_share_the_orthogonalisation_even_unevenly():
    settings = {"train__optimizer": "muon", "train__batch_size": 6, "train__tokens": 96 * 5}
    out = run_ranks(3, *train_args("ranks", **settings), before=count_matrices).out
    counts = [int(line.split()[1]) for line in out.splitlines() if line.startswith("matrices")]
    assert counts[-10:] == [3, 2] * 5  # of 8 square and 4 oblong matrices
    train("alone", **settings).ok()
    assert_close_runs("ranks", "alone", 1e-4)


def test_embeddings_and_head_have_their_own_rates():
    rates = ["train.embedding_learning_rate=0.1", "train.head_learning_rate=0.01"]
    moved = changes(random_model(), [*rates, "train.weight_decay=0"], lambda s, _: torch.ones(s))
    for name, change in moved.items():  # Adam's first step is its rate
        rate = 0.1 if "embedding" in name else 0.01 if name == "head.weight" else 4e-3
        assert change.mean().item() == pytest.approx(-rate, 1e-3)


def test_weight_decay_can_leave_out_norms_biases_and_embeddings():
    moved = changes(random_model(), ["train.weight_decay_on=matrices"], lambda s, _: torch.zeros(s))
    decayed = {name.split(".")[-2] for name, change in moved.items() if change.any()}
    assert decayed == {"qkv", "out", "up", "head"}
    assert not any(change.any() for name, change in moved.items() if name.endswith("bias"))


def test_warmup_hold_decay():
    shape = ["schedule=warmup_hold_decay", "warmup_fraction=0.1", "decay_fraction=0.2"]
    plan = Schedule.of(load_config("tiny", [f"train.{setting}" for setting in shape]))
    expected = [0.5] + [1] * 15 + [0.775, 0.55, 0.325, 0.1]
    assert [plan.lr_factor(step) for step in range(1, 21)] == pytest.approx(expected)
