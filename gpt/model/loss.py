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

from gpt.model.cross_entropy import replace_by_gradients, row_losses
from gpt.model.logit_cap import NO_CAP, LogitCap

# Half-precision matrix products are much slower when a side is not a multiple of this.
ALIGNMENT = 64
# The most terms that a matrix product may sum, by device. On M1 and M2 Macs, longer sums are
# reported to read past their operands (pytorch issues 177116 and 195163).
LONGEST_SUM = {"mps": 2**15 - ALIGNMENT}

LossAndGradients = tuple[Tensor, Tensor, Tensor]
"""The loss, and its gradients for the features and for the head."""


def usual_chunk(device: torch.device, dtype: torch.dtype) -> int:
    """Enough rows for the matrix products to run at full speed."""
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

    The scale goes in, rather than onto the result, because the gradients are made here: fp16
    would lose the small ones before a scale applied afterwards could lift them.
    """
    if longest := LONGEST_SUM.get(head.device.type):  # only chunks split the sum over V
        chunk = min(chunk or longest, longest)
    padded = _padded(head, dtype)
    return _FusedLoss.apply(
        features.to(dtype), padded, targets, scale, len(head), chunk, cap.bound, cap.curve
    )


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
    chunks = _logit_chunks(features.to(dtype), _padded(head, dtype), chunk)
    return torch.cat([row_losses(logits, targets[rows], len(head), cap) for rows, logits in chunks])


def _padded(head: Tensor, dtype: torch.dtype) -> Tensor:
    """Only the half-precision copy is padded, so no parameter or file ever holds padding."""
    if dtype == head.dtype:
        return head
    return F.pad(head.to(dtype), (0, 0, 0, -len(head) % ALIGNMENT))


def _logit_chunks(features: Tensor, head: Tensor, chunk: int) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows and their logits, all in one buffer."""
    buffer = features.new_empty(min(chunk, len(features)), len(head))
    for start in range(0, len(features), chunk):
        rows = slice(start, start + chunk)
        part = features[rows]
        yield rows, torch.mm(part, head.T, out=buffer[: len(part)])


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
    loss = scale.new_zeros(())
    d_features = features.new_zeros(features.shape)
    d_head = None
    longest = LONGEST_SUM.get(head.device.type, len(head))
    cap = LogitCap(bound, curve)
    # Only fp16 needs the scale early. Otherwise it goes onto the far smaller features.
    early_scale, late_scale = (scale, 1) if head.dtype == torch.float16 else (None, scale)
    for rows, d_logits in _logit_chunks(features, head, chunk):
        loss += replace_by_gradients(d_logits, targets[rows], early_scale, vocabulary, cap).sum()
        for d_part, head_part in zip(d_logits.split(longest, 1), head.split(longest)):
            d_features[rows].addmm_(d_part, head_part)
        d_head = _add_head_gradient(d_head, d_logits, features[rows] * late_scale)
    assert d_head is not None
    return scale * loss, d_features.mul_(late_scale), d_head.to(head.dtype).contiguous()


def _add_head_gradient(total: Tensor | None, d_logits: Tensor, features: Tensor) -> Tensor:
    """The sum of several chunks is kept in fp32."""
    if d_logits.dtype == torch.float32 and total is not None:
        return total.addmm_(d_logits.T, features)
    if d_logits.dtype == torch.bfloat16 and d_logits.is_cpu:
        part = (features.T.contiguous() @ d_logits).T  # oneDNN is slow to transpose the logits
    else:
        part = d_logits.T @ features
    return part if total is None else total.float().add_(part)


# An operator of our own is one opaque node to torch.compile, which would otherwise unroll the loop.
_operator = torch.library.custom_op("gptlab::chunked_loss", _in_chunks, mutates_args=())


@_operator.register_fake
def _shapes(features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, *_: Any) -> Any:
    return scale.new_empty(()), features.new_empty(features.shape), head.new_empty(head.shape)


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
    d_logits = d_logits.to(head.dtype)
    return scale * losses.sum(), d_logits @ head, d_logits.T @ features


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        features, head, targets, scale, vocabulary, chunk, bound, curve = inputs
        if chunk:
            in_chunks = _operator if torch.compiler.is_compiling() else _in_chunks
            loss, d_features, d_head = in_chunks(*inputs)
        else:
            cap = LogitCap(bound, curve)
            loss, d_features, d_head = _at_once(features, head, targets, scale, vocabulary, cap)
        ctx.save_for_backward(d_features, d_head)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_features, d_head = ctx.saved_tensors
        d_head = d_head * d_loss if torch.compiler.is_compiling() else d_head.mul_(d_loss)
        return d_features * d_loss, d_head, *[None] * 6
