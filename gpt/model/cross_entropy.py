"""From (N, V) logits to each row's loss and gradient, in place.

Columns from `vocabulary` on are padding.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpt.model.logit_cap import LogitCap

CACHED_LOGITS = 2**20  # that a CPU's thread takes through the softmax at once
SAFE_EXPONENT = 40  # bf16 and fp32 reach from exp(-87) to exp(88)


def row_losses(logits: Tensor, targets: Tensor, vocabulary: int, cap: LogitCap) -> Tensor:
    """It may overwrite `logits`."""
    return torch.cat([_softmax(*tile, vocabulary, cap)[0] for tile in _tiles(logits, targets)])


def replace_by_gradients(
    logits: Tensor, targets: Tensor, scale: Tensor | None, vocabulary: int, cap: LogitCap
) -> Tensor:
    """Overwrite `logits` with their gradients, times any `scale`. Returns each row's loss."""
    is_plain = scale is None and not cap.bound
    has_shortcut = is_plain and logits.is_cpu and logits.dtype == torch.bfloat16
    losses = []
    for tile, tile_targets in _tiles(logits, targets):
        tile_losses = _by_plain_exp(tile, tile_targets, vocabulary) if has_shortcut else None
        if tile_losses is None:
            tile_losses = _by_softmax(tile, tile_targets, scale, vocabulary, cap)
        losses.append(tile_losses)
    return torch.cat(losses)


def _tiles(logits: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """On a CPU, a few rows at a time, so that they stay in the cache from one pass to the next."""
    rows = len(logits)
    if logits.is_cpu:
        rows = torch.get_num_threads() * max(1, CACHED_LOGITS // logits.size(1))
    return zip(logits.split(rows), targets[:, None].split(rows))


def _softmax(
    logits: Tensor, targets: Tensor, vocabulary: int, cap: LogitCap
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each row's loss and fp32 probabilities, and the slope of the cap."""
    logits = logits.float()
    slope = cap.apply_in_place(logits)
    logits[:, vocabulary:].fill_(-torch.inf)
    # The target's own probability may underflow, and the highest one cannot.
    behind = logits.amax(1) - logits.gather(1, targets)[:, 0]
    in_place = logits if logits.is_cpu else None  # a GPU's kernel may not share its input
    probabilities = torch.softmax(logits, 1, out=in_place)
    return behind - probabilities.amax(1).log(), probabilities, slope


def _by_softmax(
    logits: Tensor, targets: Tensor, scale: Tensor | None, vocabulary: int, cap: LogitCap
) -> Tensor:
    losses, gradients, slope = _softmax(logits, targets, vocabulary, cap)
    gradients.scatter_add_(1, targets, gradients.new_full(targets.shape, -1))
    if slope is not None:
        gradients *= slope
    if scale is not None:
        gradients *= scale
    logits.copy_(gradients)
    return losses


def _by_plain_exp(logits: Tensor, targets: Tensor, vocabulary: int) -> Tensor | None:
    """bf16 has fp32's range, so ordinary logits need neither a cast nor their maximum taken off.

    For extreme ones it returns None, and leaves them as they are.
    """
    weights = logits.exp()
    weights[:, vocabulary:] = 0
    others = weights.scatter_(1, targets, 0).sum(1, keepdim=True)
    own = logits.gather(1, targets).float()
    log_total = (own.exp() + others).log()
    if not log_total.abs().max() < SAFE_EXPONENT:
        return None
    # The target's gradient is its probability less 1, which bf16 would lose where that is near 1.
    weights.scatter_(1, targets, -others)
    torch.mul(weights, (-log_total).exp().bfloat16(), out=logits)
    return (log_total - own)[:, 0]
