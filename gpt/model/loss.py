"""The head and the cross-entropy in one, without holding all N x V logits.

For one microbatch of the reference model, fp32 logits take 2.3 GiB, and autograd keeps several
such tensors. A row's gradient is just softmax minus one-hot, though, so a chunk of rows can be
taken from logits to gradients in one reused buffer and then forgotten.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt.model.logit_cap import NO_CAP, LogitCap

# Half-precision matrix products are much slower when a side is not a multiple of this.
ALIGNMENT = 64
# The most terms that a matrix product may sum, by device. On M1 and M2 Macs, longer sums are
# reported to read past their operands (pytorch issues 177116 and 195163).
LONGEST_SUM = {"mps": 2**15 - ALIGNMENT}


def usual_chunk(device: torch.device) -> int:
    """Enough rows for the matrix products to run at full speed."""
    return 1024 if device.type == "cpu" else 2048


def head_loss(
    features: Tensor,
    head: Tensor,
    targets: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    chunk: int,
    cap: LogitCap = NO_CAP,
) -> Tensor:
    """`scale` times the summed loss of (N, D) features, `chunk` rows at a time (0: all at once).

    The scale goes in, rather than onto the result, because the gradients are made here: fp16
    would lose the small ones before a scale applied afterwards could lift them.
    """
    vocabulary = len(head)
    features, head = features.to(dtype), _padded(head, dtype)
    if longest := LONGEST_SUM.get(head.device.type):  # autograd would sum over all V at once
        chunk = min(chunk or longest, longest)
    if chunk:
        return _ChunkedLoss.apply(
            features, head, targets, scale, vocabulary, chunk, cap.bound, cap.curve
        )
    logits = cap((features @ head.T).float())
    padding = torch.arange(len(head), device=head.device) >= vocabulary
    logits = logits.masked_fill(padding, -torch.inf)
    return scale * F.cross_entropy(logits, targets, reduction="sum")


@torch.no_grad()
def token_losses(
    features: Tensor,
    head: Tensor,
    targets: Tensor,
    dtype: torch.dtype,
    chunk: int,
    cap: LogitCap = NO_CAP,
) -> Tensor:
    """The (N,) fp32 loss of each row."""
    padded = _padded(head, dtype)
    chunks = _softmax_chunks(features.to(dtype), padded, targets, len(head), chunk, cap)
    return torch.cat([softmax.losses for softmax in chunks])


def _padded(head: Tensor, dtype: torch.dtype) -> Tensor:
    """Only the half-precision copy is padded, so no parameter or file ever holds padding."""
    if dtype == head.dtype:
        return head
    return F.pad(head.to(dtype), (0, 0, 0, -len(head) % ALIGNMENT))


class _Softmax(NamedTuple):
    """Of a chunk of rows."""

    rows: slice
    losses: Tensor
    probabilities: Tensor  # (rows, V)
    slope: Tensor | None  # of the soft cap


def _softmax_chunks(
    features: Tensor, head: Tensor, targets: Tensor, vocabulary: int, chunk: int, cap: LogitCap
) -> Iterator[_Softmax]:
    buffer = features.new_empty(min(chunk, len(features)), len(head))
    for start in range(0, len(features), chunk):
        rows = slice(start, start + chunk)
        part = features[rows]
        logits = torch.mm(part, head.T, out=buffer[: len(part)]).float()
        slope = cap.apply_in_place(logits)
        logits[:, vocabulary:].fill_(-torch.inf)
        # The target's own probability may underflow, and the highest one cannot.
        behind = logits.amax(1) - logits.gather(1, targets[rows, None])[:, 0]
        in_place = logits if logits.is_cpu else None  # a GPU's kernel may not share its input
        probabilities = torch.softmax(logits, 1, out=in_place)
        yield _Softmax(rows, behind - probabilities.amax(1).log(), probabilities, slope)


def _loss_and_gradients(
    features: Tensor,
    head: Tensor,
    targets: Tensor,
    scale: Tensor,
    vocabulary: int,
    chunk: int,
    bound: float | None,
    curve: str,
) -> tuple[Tensor, Tensor, Tensor]:
    loss = scale.new_zeros(())
    d_features = features.new_zeros(features.shape)
    d_head = head.new_zeros(head.shape, dtype=torch.float32)
    longest = LONGEST_SUM.get(head.device.type, len(head))
    chunks = _softmax_chunks(features, head, targets, vocabulary, chunk, LogitCap(bound, curve))
    # Only fp16 needs the scale early. Otherwise it goes onto the two far smaller results.
    is_fp16 = head.dtype == torch.float16
    late_scale = 1 if is_fp16 else scale
    for rows, losses, d_logits, slope in chunks:
        loss += losses.sum()
        d_logits.scatter_add_(1, targets[rows, None], d_logits.new_full((len(losses), 1), -1))
        if slope is not None:
            d_logits *= slope
        d_logits = (d_logits.mul_(scale) if is_fp16 else d_logits).to(head.dtype)
        for d_part, head_part in zip(d_logits.split(longest, 1), head.split(longest)):
            d_features[rows].addmm_(d_part, head_part)
        if head.dtype == d_head.dtype:
            d_head.addmm_(d_logits.T, features[rows] * late_scale)
        else:
            d_head += d_logits.T @ features[rows] * late_scale
    return scale * loss, d_features.mul_(late_scale), d_head.to(head.dtype)


# An operator of our own is one opaque node to torch.compile, which would otherwise unroll the loop.
_operator = torch.library.custom_op("gptlab::chunked_loss", _loss_and_gradients, mutates_args=())


@_operator.register_fake
def _shapes(features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, *_: Any) -> Any:
    return scale.new_empty(()), features.new_empty(features.shape), head.new_empty(head.shape)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        compute = _operator if torch.compiler.is_compiling() else _loss_and_gradients
        loss, d_features, d_head = compute(*inputs)
        ctx.save_for_backward(d_features, d_head)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_features, d_head = ctx.saved_tensors
        d_head = d_head * d_loss if torch.compiler.is_compiling() else d_head.mul_(d_loss)
        return d_features * d_loss, d_head, *[None] * 6
