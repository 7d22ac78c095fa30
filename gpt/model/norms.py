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


class ShiftedRMSNorm(RMSNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.bias


class DyT(nn.Module):
    """Squashes each value alone. Nothing here lifts a faint input, so the embeddings are scaled."""

    scales_embeddings = True

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1))
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(self.alpha * x) * self.weight + self.bias


class Derf(DyT):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.erf(self.alpha * x + self.offset) * self.weight + self.bias


# Each entry is called with the width and eps.
NORMS: dict[str, Callable[[int, float], nn.Module]] = {
    "handrolled_layernorm": LayerNorm,
    "pytorch_layernorm": nn.LayerNorm,
    "handrolled_rmsnorm": RMSNorm,
    "pytorch_rmsnorm": nn.RMSNorm,
    "shifted_rmsnorm": ShiftedRMSNorm,
    "dyt": DyT,
    "derf": Derf,
    "no_norm": nn.Identity,
}
