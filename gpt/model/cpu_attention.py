"""Causal attention in bf16, for CPUs that have AVX512-BF16 and no AMX.

PyTorch's fused kernel does not use those instructions. Plain batched matmuls do, and are several
times as fast. Like that kernel, this takes a block of queries at a time, skips the keys that come
after them, and computes the probabilities again in the backward pass instead of storing them.

Shapes: N heads over the whole batch, T tokens, D channels in a head.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

IS_FASTER_HERE = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
BLOCK_QUERIES = 256
BLOCK_SCORES = 2**20  # for each thread, so that a block stays in the cache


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
    """PyTorch's function of this name, which it calls wherever that is the faster."""
    is_cpu_bf16 = q.is_cpu and q.dtype == k.dtype == v.dtype == torch.bfloat16
    if not (IS_FASTER_HERE and is_cpu_bf16 and is_causal and not dropout):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale)
    heads = [tensor.flatten(0, 1).contiguous() for tensor in (q, k, v)]
    mixed = _CausalAttention.apply(*heads, scale or q.size(-1) ** -0.5)
    return mixed.unflatten(0, q.shape[:2])


Rows = tuple[slice, slice]
"""Some heads, and some of their tokens."""


def _blocks(q: Tensor, k: Tensor, scale: float) -> Iterator[tuple[Rows, Rows, Tensor]]:
    """Yield a block of queries, the keys that they can see, and their probabilities."""
    count, length, _ = q.shape
    size = min(length, BLOCK_QUERIES)
    group = torch.get_num_threads() * max(1, BLOCK_SCORES // (size * length))
    future = q.new_full((size, size), -torch.inf).triu(1)
    for first_head in range(0, count, group):
        heads = slice(first_head, first_head + group)
        for start in range(0, length, size):
            stop = min(start + size, length)
            queries, keys = (heads, slice(start, stop)), (heads, slice(stop))
            scores = _scaled_bmm(q[queries], k[keys].mT, scale)
            scores[..., start:].add_(future[: stop - start, : stop - start])
            yield queries, keys, torch.softmax(scores, -1, out=scores)


def _scaled_bmm(left: Tensor, right: Tensor, scale: float) -> Tensor:
    result = left.new_empty(*left.shape[:2], right.size(2))
    return result.baddbmm_(left, right, beta=0, alpha=scale)


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    mixed = v.new_empty(v.shape)
    for queries, keys, probabilities in _blocks(q, k, scale):
        mixed[queries] = probabilities.bmm(v[keys])
    return mixed


def _backward(
    d_mixed: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
    for queries, keys, probabilities in _blocks(q, k, scale):
        d_probabilities = _scaled_bmm(d_mixed[queries], v[keys].mT, scale)
        d_scores = torch._softmax_backward_data(d_probabilities, probabilities, -1, q.dtype)
        d_q[queries] = d_scores.bmm(k[keys])
        d_k[keys].add_(d_scores.mT.bmm(q[queries]))
        d_v[keys].add_(probabilities.mT.bmm(d_mixed[queries]))
    return d_q, d_k, d_v


# To torch.compile these are opaque, so it does not unroll their loops.
_forward_operator = torch.library.custom_op("gptlab::attention", _forward, mutates_args=())
_backward_operator = torch.library.custom_op("gptlab::d_attention", _backward, mutates_args=())
_forward_operator.register_fake(lambda q, k, v, _: v.new_empty(v.shape))
_backward_operator.register_fake(lambda _, *qkv: tuple(x.new_empty(x.shape) for x in qkv[:3]))


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale = scale
        forward = _forward_operator if torch.compiler.is_compiling() else _forward
        return forward(q, k, v, scale)

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor | None, ...]:
        backward = _backward_operator if torch.compiler.is_compiling() else _backward
        q, k, v = ctx.saved_tensors
        return *backward(d_mixed.contiguous(), q, k, v, ctx.scale), None
