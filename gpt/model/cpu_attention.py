"""Causal attention in bf16, for CPUs that have AVX512-BF16 and no AMX.

PyTorch's fused kernel does not use those instructions. Plain batched matmuls do, and are several
times as fast. Like that kernel, this takes a block of queries at a time, and skips the keys that
come after them.

Shapes: N heads over the whole batch, T tokens, D channels in a head.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

IS_FASTER_HERE = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
BLOCK_QUERIES = 256
BLOCK_SCORES = 2**21  # so that a block stays in the cache
# The probabilities grow with the square of T. Past this, the backward pass computes them again.
LONGEST_STORED = 1024


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
) -> Tensor:
    """The same as PyTorch's function of this name, which it calls on all other hardware."""
    is_cpu_bf16 = q.is_cpu and q.dtype == k.dtype == v.dtype == torch.bfloat16
    if not (IS_FASTER_HERE and is_cpu_bf16 and is_causal and not dropout):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale)
    heads = [tensor.flatten(0, 1).contiguous() for tensor in (q, k, v)]
    mixed = _CausalAttention.apply(*heads, scale or q.size(-1) ** -0.5)
    return mixed.unflatten(0, q.shape[:2])


Rows = tuple[slice, slice]
"""A range of heads and a range of tokens."""


def _blocks(q: Tensor) -> Iterator[tuple[Rows, Rows]]:
    """Yield a block of queries, and the keys that they can see."""
    count, length, _ = q.shape
    size = min(length, BLOCK_QUERIES)
    group = max(1, BLOCK_SCORES // (size * length))
    for first_head in range(0, count, group):
        heads = slice(first_head, first_head + group)
        for start in range(0, length, size):
            yield (heads, slice(start, start + size)), (heads, slice(start + size))


def _probabilities(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """The queries belong to the last tokens of `k`, so only those keys need the causal mask."""
    count = q.size(1)
    scores = _scaled_bmm(q, k.mT, scale)
    scores[..., -count:].add_(_causal_mask(count))
    return torch.softmax(scores, -1, out=scores)


@functools.lru_cache(4)
def _causal_mask(size: int) -> Tensor:
    return torch.full((size, size), -torch.inf, dtype=torch.bfloat16).triu(1)


def _scaled_bmm(left: Tensor, right: Tensor, scale: float) -> Tensor:
    result = left.new_empty(*left.shape[:2], right.size(2))
    return result.baddbmm_(left, right, beta=0, alpha=scale)


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> list[Tensor]:
    """Return the result, followed by any probabilities that the backward pass will reuse."""
    mixed = v.new_empty(v.shape)
    stored = []
    for queries, keys in _blocks(q):
        probabilities = _probabilities(q[queries], k[keys], scale)
        mixed[queries] = probabilities.bmm(v[keys])
        if q.size(1) <= LONGEST_STORED:
            stored.append(probabilities)
    return [mixed, *stored]


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, scale: float) -> list[Tensor]:
    blocks = _blocks(q) if q.size(1) <= LONGEST_STORED else ()
    stored = [q.new_empty(*q[queries].shape[:2], k[keys].size(1)) for queries, keys in blocks]
    return [v.new_empty(v.shape), *stored]


def _backward(
    d_mixed: Tensor, q: Tensor, k: Tensor, v: Tensor, stored: list[Tensor], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for number, (queries, keys) in enumerate(_blocks(q)):
        probabilities = stored[number] if stored else _probabilities(q[queries], k[keys], scale)
        d_probabilities = _scaled_bmm(d_mixed[queries], v[keys].mT, scale)
        d_scores = torch._softmax_backward_data(d_probabilities, probabilities, -1, q.dtype)
        d_q[queries] = d_scores.bmm(k[keys])
        d_k[keys].add_(d_scores.mT.bmm(q[queries]))
        d_v[keys].add_(probabilities.mT.bmm(d_mixed[queries]))
    return d_q, d_k, d_v


# torch.compile does not look inside a custom operator, so it will not unroll these loops.
_forward_operator = torch.library.custom_op("gptlab::attention", _forward, mutates_args=())
_backward_operator = torch.library.custom_op("gptlab::d_attention", _backward, mutates_args=())
_forward_operator.register_fake(_forward_shapes)
_backward_operator.register_fake(lambda _, *qkv: tuple(x.new_empty(x.shape) for x in qkv[:3]))


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        forward = _forward_operator if torch.compiler.is_compiling() else _forward
        mixed, *stored = forward(q, k, v, scale)
        ctx.save_for_backward(q, k, v, *stored)
        ctx.scale = scale
        return mixed

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        backward = _backward_operator if torch.compiler.is_compiling() else _backward
        q, k, v, *stored = ctx.saved_tensors
        return *backward(d_mixed.contiguous(), q, k, v, stored, ctx.scale), None
