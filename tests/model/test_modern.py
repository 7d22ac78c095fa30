"""The modern recipe's switches: each against something independent, and mixed at random."""

import random

import pytest
import torch
from support.formulas import ACTIVATIONS, CAPS, plain_logits
from support.processes import run_ranks
from support.reference import assert_exports_exactly, random_ids, random_model, small_config
from support.runs import assert_close_runs, assert_same_run, metrics, train, train_args
from torch.nn import functional as F

from gpt.config import ModelConfig, load_config
from gpt.model.build import build_model
from gpt.model.logit_cap import LogitCap
from gpt.model.loss import head_loss, token_losses
from gpt.model.objective import Objective
from gpt.model.registry import REGISTRY
from gpt.model.size import count_parameters, flops_per_token
from gpt.optim import muon
from gpt.optim.optimizer import OptimizerWrapper
from gpt.optim.schedule import Schedule
from gpt.training.devices.world import join_world

MODEL_SWITCHES = {
    "positions": ["learned", "rotary"],
    "feed_forward": list(ACTIVATIONS),
    "norm_placement": ["pre", "peri"],
    "logit_cap": [None, 3.0],
    "init": ["pytorch", "gpt2"],
    **{key: [False, True] for key in ("qk_norm", "bias", "qkv_bias", "zero_init", "tie_weights")},
}
TRAIN_SWITCHES = {
    "optimizer": ["adamw", "muon"],
    "embedding_learning_rate": ["null", 0.02],
    "weight_decay_on": ["all", "matrices"],
    "schedule": ["cosine", "warmup_hold_decay"],
}
LLAMA = {"norm_type": "pytorch_rmsnorm", "positions": "rotary", "feed_forward": "swiglu"}


def sampled(switches, *seed):
    """Each switch has a generator of its own. With one for all, Muon always came with rotary."""
    return {
        key: random.Random(repr((key, *seed))).choice(values) for key, values in switches.items()
    }


def test_the_training_mixes_pair_every_optimizer_with_every_kind_of_positions():
    mixes = [sampled(MODEL_SWITCHES | TRAIN_SWITCHES, norm) for norm in REGISTRY["norm"]]
    assert len({(mix["optimizer"], mix["positions"]) for mix in mixes}) == 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("norm", REGISTRY["norm"])
def test_any_mix_follows_its_formula_and_exports_and_caches_exactly(norm, seed):
    model = random_model(norm_type=norm, **sampled(MODEL_SWITCHES, norm, seed))
    ids = random_ids(2, 16)
    torch.testing.assert_close(model(ids).double(), plain_logits(model, ids), atol=2e-4, rtol=1e-4)
    assert_exports_exactly(model)


@pytest.mark.parametrize("norm", REGISTRY["norm"])
def test_any_mix_resumes_exactly_and_trains_alike_on_two_ranks(norm):
    model = sampled(MODEL_SWITCHES, norm) | {"norm_type": norm, "init": "gpt2"}
    settings = {f"model__{key}": str(value).replace("None", "null") for key, value in model.items()}
    settings |= {f"train__{key}": value for key, value in sampled(TRAIN_SWITCHES, norm).items()}
    settings |= {"train__tokens": 128 * 8}
    train("unbroken", **settings).ok()
    train("resumed", "--stop-after", 3, **settings).ok()
    train("resumed", **settings).ok()
    assert_same_run("resumed", "unbroken")
    run_ranks(2, *train_args("ranks", **settings))
    assert_close_runs("ranks", "unbroken", 1e-3)


@pytest.mark.parametrize("norm", REGISTRY["norm"])
def test_any_mix_compiles_as_one_graph_with_the_same_gradients(norm):
    model = random_model(norm_type=norm, n_layers=1, **sampled(MODEL_SWITCHES, norm, "compiled"))
    eager = Objective(model)
    torch._dynamo.reset()
    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
    found, wanted = (
        torch.autograd.grad(f(random_ids(2, 17), torch.tensor(1 / 32))[0], list(model.parameters()))
        for f in (compiled, eager)
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("switches", "model_type"),
    [
        ({"bias": False}, "llama"),
        ({"qkv_bias": True, "tie_weights": True, "rotary_base": 500}, "llama"),
        ({"norm_type": "handrolled_rmsnorm"}, "llama"),
        ({"bias": False, "qk_norm": True, "zero_init": True}, "qwen3"),
        ({"bias": False, "qk_norm": True, "qkv_bias": True}, "qwen3"),
        ({"qk_norm": True}, "gptlab"),
        ({"bias": False, "logit_cap": 5}, "gptlab"),
        (
            {
                "norm_type": "pytorch_layernorm",
                "positions": "learned",
                "feed_forward": "gelu",
                "bias": False,
            },
            "gpt2",
        ),
    ],
)
def test_a_model_exports_as_a_stock_class_wherever_it_is_one(switches, model_type):
    assert assert_exports_exactly(random_model(**LLAMA | switches)) == model_type


def test_swiglu_has_as_many_weights_as_gelu():
    gelu, swiglu = (ModelConfig(feed_forward=kind, bias=False) for kind in ("gelu", "swiglu"))
    assert count_parameters(gelu) == count_parameters(swiglu)
    assert flops_per_token(gelu) == flops_per_token(swiglu)


def test_zero_init_makes_each_block_the_identity_and_leaves_other_weights_alone():
    plain, zeroed = (build_model(small_config(zero_init=on), 0).state_dict() for on in (0, 1))
    for name, tensor in zeroed.items():
        assert torch.equal(tensor, plain[name] * (".out." not in name))


@pytest.mark.parametrize("chunk", [0, 16])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("curve", CAPS)
def test_the_fused_loss_caps_its_logits(curve, dtype, tolerance, chunk):
    cap = LogitCap(3.0, curve)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(37, 16), (101, 16)]]
    targets = random_ids(37, below=101)
    exact = F.cross_entropy(CAPS[curve](inputs[0].double() @ inputs[1].double().T, 3), targets)
    ours = head_loss(*inputs, targets, torch.tensor(1 / 37), dtype, chunk, cap)
    held_out = token_losses(*inputs, targets, dtype, 16, cap).mean()
    assert [ours.item(), held_out.item()] == pytest.approx([exact.item()] * 2, tolerance)
    for a, b in zip(torch.autograd.grad(ours, inputs), torch.autograd.grad(exact, inputs)):
        assert (a - b).norm() < tolerance * b.norm()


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


def test_the_modern_recipe_runs_in_half_precision():
    modern = {"train__optimizer": "muon", "model__positions": "rotary", "model__qk_norm": True}
    train("exact", **modern).ok()
    train("half", **modern, train__precision="fp16").ok()
    assert metrics("half", "loss") == pytest.approx(metrics("exact", "loss"), abs=0.01)
