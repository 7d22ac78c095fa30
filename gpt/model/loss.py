"""The head and the cross-entropy in one, without holding all N x V logits in fp32.

For one microbatch of the reference model, fp32 logits take 2.3 GiB, and autograd keeps several
such tensors. A row's gradient is just softmax minus one-hot, though, so the forward pass can turn
logits into gradients in place and then forget them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt.data.batches import IGNORE_INDEX
from gpt.model.cpu_loss import loss_by_slices
from gpt.model.logit_cap import NO_CAP, LogitCap

# Half-precision matmuls are much slower when a side is not a multiple of this.
ALIGNMENT = 64
# The most terms that a matmul may sum, by device. On M1 and M2 Macs, longer sums are
# reported to read past their operands (pytorch issues 177116 and 195163).
LONGEST_SUM = {"mps": 2**15 - ALIGNMENT}
CACHED_LOGITS = 2**20  # that a CPU's thread takes through the softmax at once

LossAndGradients = tuple[Tensor, Tensor, Tensor]
"""The loss, and its scaled gradients for the features and for the head."""


def usual_chunk(device: torch.device, dtype: torch.dtype) -> int:
    """Enough rows for the matmuls to run at full speed."""
    return 1024 if device.type == "cpu" and dtype == torch.float32 else 2048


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

    A row whose target is IGNORE_INDEX adds nothing to the loss or to any gradient.

    The scale goes in, rather than onto the result, because the gradients are made here: fp16
    would lose the small ones before a scale applied afterwards could lift them.
    """
    longest = LONGEST_SUM.get(head.device.type)
    if longest:  # only chunks split the sum over V
        chunk = min(chunk or longest, longest)
    return _FusedLoss.apply(features.to(dtype), head, targets, scale, chunk, cap.bound, cap.curve)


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
    padded, losses = _padded(head, dtype), []
    buffer = padded.new_empty(min(chunk, len(features)), len(padded))
    for rows, chunk_targets in zip(
        features.to(dtype).split(chunk), targets.clamp(min=0).split(chunk)
    ):
        logits = torch.mm(rows, padded.T, out=buffer[: len(rows)])
        for tile, tile_targets in _tiles(logits, chunk_targets):
            tile_losses, _, _ = _softmax(tile, tile_targets, len(head), cap)
            losses.append(tile_losses)
    return torch.cat(losses).where(targets != IGNORE_INDEX, 0)


def _padded(head: Tensor, dtype: torch.dtype) -> Tensor:
    """Only the half-precision copy is padded, so no parameter or file ever holds padding."""
    if dtype == head.dtype:
        return head
    return F.pad(head.to(dtype), (0, 0, 0, -len(head) % ALIGNMENT))


def _tiles(logits: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """On a CPU, a few rows at a time, so that their fp32 copy never leaves the cache."""
    rows = len(logits)
    if logits.is_cpu:
        rows = torch.get_num_threads() * max(1, CACHED_LOGITS // logits.size(1))
    return zip(logits.split(rows), targets.split(rows))


def _softmax(
    logits: Tensor, targets: Tensor, vocabulary: int, cap: LogitCap
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each row's loss and probabilities, and the slope of the cap. It may overwrite `logits`."""
    logits = logits.float()
    slope = cap.apply_in_place(logits)
    logits[:, vocabulary:].fill_(-torch.inf)
    # The target's own probability may underflow, and the highest one cannot.
    behind = logits.amax(1) - logits.gather(1, targets[:, None])[:, 0]
    in_place = logits if logits.is_cpu else None  # a GPU's kernel may not share its input
    probabilities = torch.softmax(logits, 1, out=in_place)
    return behind - probabilities.amax(1).log(), probabilities, slope


def _by_softmax(
    features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, vocabulary: int, cap: LogitCap
) -> LossAndGradients:
    """For one chunk, on any device and for any logits. The loss is each row's own, unscaled."""
    # Only fp16 needs the scale early. Otherwise it goes onto the far smaller features.
    is_fp16 = head.dtype == torch.float16
    late_scale = 1 if is_fp16 else scale
    logits, losses = features @ head.T, []
    for tile, tile_targets in _tiles(logits, targets):
        tile_losses, d_tile, slope = _softmax(tile, tile_targets, vocabulary, cap)
        d_tile.scatter_add_(1, tile_targets[:, None], d_tile.new_full((len(tile), 1), -1))
        if slope is not None:
            d_tile *= slope
        tile.copy_(d_tile.mul_(scale) if is_fp16 else d_tile)
        losses.append(tile_losses)
    d_logits = logits

    d_features = features.new_zeros(features.shape)
    longest = LONGEST_SUM.get(head.device.type, len(head))
    for d_part, head_part in zip(d_logits.split(longest, 1), head.split(longest)):
        d_features.addmm_(d_part, head_part)
    d_head = d_logits.T @ (features * late_scale)
    return torch.cat(losses), d_features.mul_(late_scale), d_head.float()


def _in_chunks(
    features: Tensor,
    head: Tensor,
    targets: Tensor,
    scale: Tensor,
    vocabulary: int,
    chunk: int,
    bound: float | None,
    curve: str,
) -> LossAndGradients:
    def of_chunk(rows: slice) -> LossAndGradients:
        # A row of zeros gives the head no gradient, whatever its target.
        is_scored = targets[rows] != IGNORE_INDEX
        scored_features = features[rows].where(is_scored[:, None], 0)
        inputs = scored_features, head, targets[rows].clamp(min=0), scale, vocabulary
        has_shortcut = head.is_cpu and head.dtype == torch.bfloat16 and not bound
        found = loss_by_slices(*inputs) if has_shortcut else None
        losses, d_features, d_head = found or _by_softmax(*inputs, LogitCap(bound, curve))
        d_features.masked_fill_(~is_scored[:, None], 0)
        return scale * losses.where(is_scored, 0).sum(), d_features, d_head

    loss, first_d_features, d_head = of_chunk(slice(chunk))
    d_features = [first_d_features]
    for start in range(chunk, len(features), chunk):
        chunk_loss, chunk_d_features, chunk_d_head = of_chunk(slice(start, start + chunk))
        loss += chunk_loss
        d_features.append(chunk_d_features)
        d_head += chunk_d_head
    return loss, torch.cat(d_features), d_head


# An operator of our own is one opaque node to torch.compile, which would otherwise unroll the loop.
_operator = torch.library.custom_op("gptlab::chunked_loss", _in_chunks, mutates_args=())


@_operator.register_fake
def _shapes(features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, *_: Any) -> Any:
    return (
        scale.new_empty(()),
        features.new_empty(features.shape),
        head.new_empty(head.shape, dtype=torch.float32),
    )


def _at_once(
    features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, vocabulary: int, cap: LogitCap
) -> LossAndGradients:
    """Written so that torch.compile makes one kernel of all that lies between the matmuls."""
    logits = (features @ head.T).float()
    slope = cap.apply_in_place(logits)
    ids = torch.arange(len(head), device=head.device)
    is_target = ids == targets[:, None]
    logits = logits.masked_fill(ids >= vocabulary, -torch.inf)
    highest = logits.amax(1, keepdim=True)
    weights = (logits - highest).exp()
    total = weights.sum(1, keepdim=True)
    losses = highest - logits.where(is_target, 0).sum(1, keepdim=True) + total.log()

    d_logits = (weights / total - is_target.float()) * scale
    if slope is not None:
        d_logits = d_logits * slope
    is_scored = targets[:, None] != IGNORE_INDEX
    d_logits = d_logits.where(is_scored, 0).to(head.dtype)
    return scale * losses.where(is_scored, 0).sum(), d_logits @ head, d_logits.T @ features


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        features, head, targets, scale, chunk, bound, curve = inputs
        shared = features, _padded(head, features.dtype), targets, scale, len(head)
        if chunk:
            in_chunks = _operator if torch.compiler.is_compiling() else _in_chunks
            loss, d_features, d_head = in_chunks(*shared, chunk, bound, curve)
        else:
            loss, d_features, d_head = _at_once(*shared, LogitCap(bound, curve))
        ctx.save_for_backward(d_features, d_head[: len(head)])
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_features, d_head = ctx.saved_tensors
        d_head = d_head.float()
        d_head = d_head * d_loss if torch.compiler.is_compiling() else d_head.mul_(d_loss)
        return d_features * d_loss, d_head, *[None] * 5
