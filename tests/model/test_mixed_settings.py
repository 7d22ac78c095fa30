"""Random mixes of the model's settings follow their formulas, resume, compile and export."""

import random

import pytest
import torch
from support.formulas import ACTIVATIONS, plain_logits
from support.processes import run_ranks
from support.reference import assert_exports_exactly, random_ids, random_model
from support.runs import assert_close_runs, assert_same_run, metrics, train, train_args

from gpt.config import ModelConfig
from gpt.data.batches import Batch
from gpt.model.objective import Objective
from gpt.model.registry import REGISTRY
from gpt.model.size import count_parameters, flops_per_token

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
        torch.autograd.grad(
            f(Batch.from_sequences(random_ids(2, 17)), torch.tensor(1 / 32))[0],
            list(model.parameters()),
        )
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


def test_the_modern_recipe_runs_in_half_precision():
    modern = {"train__optimizer": "muon", "model__positions": "rotary", "model__qk_norm": True}
    train("exact", **modern).ok()
    train("half", **modern, train__precision="fp16").ok()
    assert metrics("half", "loss") == pytest.approx(metrics("exact", "loss"), abs=0.01)
