"""The network and its norms, against transformers and against plain formulas in float64."""

import pytest
import torch
from support.formulas import NORM_FORMULAS
from support.reference import as_transformers, random_ids, random_model, small_config

from gpt.config import ModelConfig
from gpt.model.build import build_model
from gpt.model.registry import REGISTRY
from gpt.model.size import count_parameters, flops_per_token

EPS = 1e-3


@pytest.mark.parametrize(
    ("norm", "count"),
    [
        ("handrolled_layernorm", 163_009_536),
        ("pytorch_layernorm", 163_009_536),
        ("handrolled_rmsnorm", 162_990_336),
        ("pytorch_rmsnorm", 162_990_336),
        ("no_norm", 162_971_136),
    ],
)
def test_the_reference_models_have_their_published_size(norm, count):
    assert count_parameters(ModelConfig(norm_type=norm)) == count
    assert flops_per_token(ModelConfig(norm_type=norm)) == 854_438_400


def test_gpt2s_own_switches_give_gpt2s_size():
    assert count_parameters(ModelConfig(tie_weights=True, qkv_bias=True)) == 124_439_808


@pytest.mark.parametrize("spread", [0.03, 1, 30])
@pytest.mark.parametrize("name", REGISTRY["norm"])
def test_a_norm_and_its_gradients_follow_its_formula(name, spread):
    torch.manual_seed(0)
    norm = REGISTRY["norm"][name](24, EPS)
    for tensor in norm.parameters():
        tensor.data.normal_()
    x = (spread * (torch.randn(3, 5, 24) + 0.7)).requires_grad_()
    exact = {
        k: v.detach().double().requires_grad_() for k, v in [("x", x), *norm.named_parameters()]
    }
    upstream = torch.randn(3, 5, 24)

    ours, theirs = norm(x), NORM_FORMULAS[name](exact["x"], exact, EPS)
    found = [ours, *torch.autograd.grad(ours, [x, *norm.parameters()], upstream)]
    wanted = [theirs, *torch.autograd.grad(theirs, list(exact.values()), upstream.double())]
    for a, b in zip(found, wanted, strict=True):
        torch.testing.assert_close(
            a.double(), b, rtol=1e-4, atol=1e-5 * max(1, b.abs().max().item())
        )


@pytest.mark.parametrize("kind", ["layernorm", "rmsnorm"])
def test_handrolled_and_builtin_norms_load_each_other(kind):
    handrolled = random_model(norm_type=f"handrolled_{kind}")
    builtin = build_model(small_config(norm_type=f"pytorch_{kind}"), 5)
    builtin.load_state_dict(handrolled.state_dict())
    torch.testing.assert_close(builtin(random_ids(2, 16)), handrolled(random_ids(2, 16)))


@pytest.mark.parametrize("switches", [{}, {"qkv_bias": True, "tie_weights": True}])
@pytest.mark.parametrize("norm", ["handrolled_layernorm", "pytorch_layernorm"])
def test_logits_match_transformers(norm, switches):
    model, ids = random_model(norm_type=norm, **switches), random_ids(3, 16)
    torch.testing.assert_close(model(ids), as_transformers(model)(ids).logits, atol=2e-5, rtol=1e-5)


def test_dropout_acts_only_in_training():
    model, ids = random_model(drop_rate=0.5), random_ids(2, 16)
    assert torch.equal(model(ids), random_model()(ids))
    assert not torch.equal(model.train()(ids), model(ids))
