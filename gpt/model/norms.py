"""Normalisation layers. A new one is a class and a line in NORMS.

Every norm calls its gain `weight` and its shift `bias`, as PyTorch does, so the hand-rolled and
built-in forms load each other's checkpoints.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        return centred * torch.rsqrt(variance + self.eps) * self.weight + self.bias


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


# Each entry is called with the width and eps.
NORMS: dict[str, Callable[[int, float], nn.Module]] = {
    "handrolled_layernorm": LayerNorm,
    "pytorch_layernorm": nn.LayerNorm,
    "handrolled_rmsnorm": RMSNorm,
    "pytorch_rmsnorm": nn.RMSNorm,
    "no_norm": nn.Identity,
}
