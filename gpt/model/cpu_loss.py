"""The head and the cross-entropy in bf16 on a CPU, for a slice of the vocabulary at a time.

bf16 has the range of fp32, so exp can take ordinary logits as they are, without their maximum taken
off. Each slice then goes from its matmul to exp while it is in the cache. The division by each
row's total moves onto the features, which are far smaller.

Shapes: N rows of width D, and S slices of W tokens.
"""

import torch
from torch import Tensor

SLICE_TOKENS = 2048
SAFE_EXPONENT = 40  # bf16 and fp32 reach from exp(-87) to exp(88)


def loss_by_slices(
    features: Tensor, head: Tensor, targets: Tensor, scale: Tensor, vocabulary: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Each row's loss, and the two gradients of `scale` times their sum. None for extreme logits.

    The rows of `head` from `vocabulary` on are padding.
    """
    head_slices = head.split(SLICE_TOKENS)
    width = len(head_slices[0])
    weights = features.new_empty(len(head_slices), len(features), width)  # (S, N, W)
    slices = [block[:, : len(head_slice)] for block, head_slice in zip(weights, head_slices)]
    for block, head_slice in zip(slices, head_slices):
        torch.mm(features, head_slice.T, out=block).exp_()
    weights[-1, :, vocabulary - width * (len(slices) - 1) :] = 0

    at_target = targets // width, torch.arange(len(targets)), targets % width
    own = weights[at_target].float()
    weights[at_target] = 0
    others = weights.sum(2).float().sum(0)
    total = own + others
    losses = total.log() - own.log()
    if not (total.log().abs().max() < SAFE_EXPONENT and losses.max() < SAFE_EXPONENT):
        return None
    # The target's gradient is its probability less 1, which bf16 would lose where that is near 1.
    weights[at_target] = -others.bfloat16()

    row_scale = (scale / total)[:, None]
    scaled_features = (features * row_scale).bfloat16()
    d_features = torch.zeros(features.shape)
    d_head = torch.empty(head.shape)
    for block, head_slice, d_head_slice in zip(slices, head_slices, d_head.split(width)):
        d_features += block @ head_slice
        d_head_slice.copy_(block.T @ scaled_features)
    return losses, d_features.mul_(row_scale).bfloat16(), d_head
