"""The fused loss and its gradients, against plain cross-entropy in float64."""

import math

import pytest
import torch
from support.formulas import CAPS
from support.reference import (
    random_ids,
)
from torch.nn import functional as F

from gpt.model import cpu_loss, loss
from gpt.model.logit_cap import LogitCap
from gpt.model.loss import head_loss, token_losses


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
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_not_even_one_row_of_padding_gets_any_probability(dtype, chunk):
    """Every real logit is -8, so a padding row's logit of 0 would take nearly all of it."""
    features, head = torch.ones(4, 8), -torch.ones(3, 8)
    found = head_loss(features, head, torch.zeros(4).long(), torch.tensor(1 / 4), dtype, chunk)
    assert found.item() == pytest.approx(math.log(3), rel=0.01)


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
