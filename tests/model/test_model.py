"""The network and its loss, against transformers and against plain formulas in float64."""

import math

import pytest
import torch
from support.formulas import NORM_FORMULAS
from support.reference import as_transformers, random_ids, random_model, small_config
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.model import cpu_loss, loss
from gpt.model.build import build_model
from gpt.model.loss import head_loss, token_losses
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


@pytest.mark.parametrize("init", ["pytorch", "gpt2"])
@pytest.mark.parametrize("name", REGISTRY["norm"])
def test_weights_outside_the_norms_start_the_same(name, init):
    plain = build_model(small_config(norm_type="no_norm", init=init), 7).state_dict()
    other = build_model(small_config(norm_type=name, init=init), 7).state_dict()
    assert all(torch.equal(tensor, other[key]) for key, tensor in plain.items())
    reseeded = build_model(small_config(norm_type=name, init=init), 8).state_dict()
    assert not torch.equal(plain["head.weight"], reseeded["head.weight"])


def test_the_inits_have_their_distributions():
    default = build_model(small_config(emb_dim=256), 0)
    assert default.token_embedding.weight.std().item() == pytest.approx(1, 0.02)
    layer = default.blocks[0].feed_forward.out
    assert layer.weight.abs().max().item() == pytest.approx(1 / 32, 0.001)
    assert layer.weight.std().item() == pytest.approx(1 / 32 / math.sqrt(3), 0.02)
    assert 0.9 / 32 < layer.bias.abs().max() <= 1 / 32

    for name, tensor in build_model(small_config(emb_dim=256, init="gpt2"), 0).named_parameters():
        if name.endswith("bias"):
            assert not tensor.any()
        elif tensor.ndim == 2:
            assert tensor.std().item() == pytest.approx(0.01 if ".out." in name else 0.02, 0.05)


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


@pytest.mark.parametrize(("init", "scale"), [("gpt2", 8), ("pytorch", 0.16)])
@pytest.mark.parametrize("norm", ["dyt", "derf"])
def test_squashing_norms_get_equally_large_embeddings_from_either_init(norm, init, scale):
    model = build_model(small_config(norm_type=norm, init=init, emb_dim=64), 0)
    assert model.embedding_scale.weight.item() == pytest.approx(scale)
    assert model.final_norm.alpha.item() == 1


def test_dropout_acts_only_in_training():
    model, ids = random_model(drop_rate=0.5), random_ids(2, 16)
    assert torch.equal(model(ids), random_model()(ids))
    assert not torch.equal(model.train()(ids), model(ids))


def loss_and_gradients(function, rows=37, vocabulary=101, dtype=torch.float32):
    torch.manual_seed(0)
    features = torch.randn(rows, 16).to(dtype).requires_grad_()
    head = (0.3 * torch.randn(vocabulary, 16)).to(dtype).requires_grad_()
    loss = function(features, head, random_ids(rows, below=vocabulary))
    return [t.double() for t in (loss, *torch.autograd.grad(3 * loss, [features, head]))]


def plain_loss(features, head, targets):
    return F.cross_entropy(features @ head.T, targets)


@pytest.mark.parametrize("chunk", [0, 1, 16, 512])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
def test_the_fused_loss_is_cross_entropy_and_padding_stays_out_of_it(dtype, tolerance, chunk):
    found = loss_and_gradients(lambda *x: head_loss(*x, torch.tensor(1 / 37), dtype, chunk))
    for ours, exact in zip(found, loss_and_gradients(plain_loss, dtype=torch.float64)):
        assert (ours - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("chunk", [0, 16])
def test_fp16_gradients_are_scaled_before_they_can_underflow(chunk):
    share = 1 / 98_304  # of one token in the reference batch; times a probability, below fp16
    scale = torch.tensor(2.0**16 * share)
    found = loss_and_gradients(lambda *x: head_loss(*x, scale, torch.float16, chunk), 32, 5000)
    exact = loss_and_gradients(plain_loss, 32, 5000, torch.float64)
    untargeted = exact[2].norm(dim=1) < exact[2].norm(dim=1).median()
    ours, wanted = found[2][untargeted] / (32 * scale), exact[2][untargeted]
    assert (ours - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("vocabulary", [50, 101, 128, 150])
@pytest.mark.parametrize(("spread", "offset"), [(1, 0), (3, -25), (3, 25), (1, -120), (60, 0)])
def test_bf16_gradients_hold_for_any_logits_and_for_targets_that_are_nearly_certain(
    vocabulary, spread, offset, monkeypatch
):
    monkeypatch.setattr(cpu_loss, "SLICE_TOKENS", 128)
    monkeypatch.setattr(loss, "CACHED_LOGITS", 500)
    torch.manual_seed(0)
    logits, targets = (
        offset + spread * torch.randn(37, vocabulary),
        random_ids(37, below=vocabulary),
    )
    logits[range(9), targets[:9]] = logits[:9].amax(1) + 11
    # With this head the features are the logits, so each row's gradient can be checked alone.
    found, wanted = [], []
    for results, dtype in ((found, torch.float32), (wanted, torch.float64)):
        inputs = [x.to(dtype).requires_grad_() for x in (logits.bfloat16(), torch.eye(vocabulary))]
        if dtype == torch.float64:
            results.append(plain_loss(*inputs, targets))
        else:
            results.append(head_loss(*inputs, targets, torch.tensor(1 / 37), torch.bfloat16, 24))
        results += torch.autograd.grad(results[0], inputs)

    assert found[0].item() == pytest.approx(wanted[0].item(), abs=0.002)
    assert ((found[1] - wanted[1]).norm(dim=1) < 0.015 * wanted[1].norm(dim=1) + 1e-8).all()
    assert (found[2] - wanted[2]).norm() < 0.01 * wanted[2].norm()


def test_token_losses_are_each_rows_cross_entropy():
    torch.manual_seed(0)
    features, head, targets = (
        30 * torch.randn(37, 16),
        torch.randn(101, 16),
        random_ids(37, below=101),
    )
    exact = F.cross_entropy(features.double() @ head.double().T, targets, reduction="none")
    torch.testing.assert_close(
        token_losses(features, head, targets, torch.float32, 8), exact.float()
    )
