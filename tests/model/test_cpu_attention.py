"""Attention by batched matmuls is the plain formula, in both passes."""

import random

import pytest
import torch

from gpt.model import cpu_attention


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(cpu_attention, "IS_FASTER_HERE", True)
    monkeypatch.setattr(cpu_attention, "BLOCK_QUERIES", 8)
    monkeypatch.setattr(cpu_attention, "BLOCK_SCORES", 400)
    monkeypatch.setattr(cpu_attention, "LONGEST_STORED", 30)
    monkeypatch.setattr(cpu_attention.F, "scaled_dot_product_attention", None)


def ours(q, k, v, scale=None):
    return cpu_attention.scaled_dot_product_attention(q, k, v, None, 0.0, True, scale=scale)


def formula(q, k, v, scale):
    scores = q @ k.mT * (scale or q.size(-1) ** -0.5)
    is_later = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(is_later, -torch.inf).softmax(-1) @ v


def with_gradients(function, tensors, scale):
    *inputs, d_result = (tensor.detach().requires_grad_() for tensor in tensors)
    result = function(*inputs, scale)
    return [result, *torch.autograd.grad(result, inputs, d_result)]


@pytest.mark.parametrize("seed", range(20))
def test_it_is_the_formula_for_any_shape(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads, length = rng.randint(1, 3), rng.randint(1, 5), rng.choice([2, 7, 8, 9, 24, 37])
    tensors = torch.randn(4, batch, length, heads, rng.choice([2, 12, 32])).transpose(2, 3)
    tensors, scale = tensors.bfloat16(), rng.choice([None, 0.12])
    found = with_gradients(ours, tensors, scale)
    for mine, exact in zip(found, with_gradients(formula, tensors.double(), scale)):
        assert (mine - exact).norm() < 0.015 * exact.norm()


def test_no_later_token_changes_a_bit_of_an_earlier_one():
    torch.manual_seed(0)
    tensors = torch.randn(3, 2, 3, 21, 8).bfloat16()
    changed = tensors.clone()
    changed[..., 11:, :] = 50 * torch.randn(3, 2, 3, 10, 8)
    assert torch.equal(ours(*tensors)[:, :, :11], ours(*changed)[:, :, :11])
