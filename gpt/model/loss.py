"""The head and the cross-entropy in one, without holding all N x V logits.

For one microbatch of the reference model, fp32 logits take 2.3 GiB, and autograd keeps several
such tensors. A row's gradient is just softmax minus one-hot, though, so a chunk of rows can be
taken from logits to gradients in one reused buffer and then forgotten.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# Half-precision matrix products are much slower when a side is not a multiple of this.
ALIGNMENT = 64


def head_loss(
    features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, dtype: torch.dtype, chunk: int
) -> Tensor:
    """`scale` times the summed loss of (N, D) features, `chunk` rows at a time (0: all at once).

    The scale goes in, rather than onto the result, because the gradients are made here: fp16
    would lose the small ones before a scale applied afterwards could lift them.
    """
    vocabulary = len(head)
    features, head = features.to(dtype), _padded(head, dtype)
    if chunk:
        return _chunked_loss(features, head, targets, scale, vocabulary, chunk)[0]
    logits = (features @ head.T).float()
    padding = torch.arange(len(head), device=head.device) >= vocabulary
    logits = logits.masked_fill(padding, -torch.inf)
    return scale * F.cross_entropy(logits, targets, reduction="sum")


@torch.no_grad()
def token_losses(
    features: Tensor, head: Tensor, targets: Tensor, dtype: torch.dtype, chunk: int
) -> Tensor:
    """The (N,) fp32 loss of each row."""
    chunks = _softmax_chunks(features.to(dtype), _padded(head, dtype), targets, len(head), chunk)
    return torch.cat([losses for _, losses, _, _ in chunks])


def _padded(head: Tensor, dtype: torch.dtype) -> Tensor:
    """Only the half-precision copy is padded, so no parameter or file ever holds padding."""
    if dtype == head.dtype:
        return head
    return F.pad(head.to(dtype), (0, 0, 0, -len(head) % ALIGNMENT))


def _softmax_chunks(
    features: Tensor, head: Tensor, targets: Tensor, vocabulary: int, chunk: int
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield rows, their losses, and their softmax as a numerator and a denominator."""
    buffer = features.new_empty(min(chunk, len(features)), len(head))
    for start in range(0, len(features), chunk):
        rows = slice(start, start + chunk)
        part = features[rows]
        logits = torch.mm(part, head.T, out=buffer[: len(part)]).float()
        logits[:, vocabulary:].fill_(-torch.inf)
        logits -= logits.amax(1, keepdim=True)
        chosen = logits.gather(1, targets[rows, None])
        total = logits.exp_().sum(1, keepdim=True)
        yield rows, (total.log() - chosen).squeeze(1), logits, total


# An operator of our own is one opaque node to torch.compile, which would otherwise unroll the loop.
@torch.library.custom_op("gptlab::chunked_loss", mutates_args=())
def _chunked_loss(
    features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, vocabulary: int, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and its gradients for the features and the head."""
    loss = scale.new_zeros(())
    d_features = features.new_empty(features.shape)
    d_head = head.new_zeros(head.shape, dtype=torch.float32)
    for rows, losses, exps, total in _softmax_chunks(features, head, targets, vocabulary, chunk):
        loss += losses.sum()
        exps.scatter_add_(1, targets[rows, None], -total)
        d_logits = exps.mul_(scale / total).to(head.dtype)
        torch.mm(d_logits, head, out=d_features[rows])
        if head.dtype == d_head.dtype:
            d_head.addmm_(d_logits.T, features[rows])
        else:
            d_head += d_logits.T @ features[rows]
    return scale * loss, d_features, d_head.to(head.dtype)


@_chunked_loss.register_fake
def _shapes(
    features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, vocabulary: int, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    return scale.new_empty(()), features.new_empty(features.shape), head.new_empty(head.shape)


def _keep_gradients(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, d_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    d_features, d_head = ctx.saved_tensors
    return d_features * d_loss, d_head * d_loss, None, None, None, None


_chunked_loss.register_autograd(_backward, setup_context=_keep_gradients)
