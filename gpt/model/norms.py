"""Normalisation layers. Each is called with the width and eps.

Every norm calls its gain `weight` and its shift `bias`, as PyTorch does, so the hand-rolled and
built-in forms load each other's checkpoints.
"""

import torch
from torch import Tensor, nn

from gpt.model.registry import register


@register("norm", "handrolled_layernorm")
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


@register("norm", "handrolled_rmsnorm")
class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


@register("norm", "shifted_rmsnorm")
class ShiftedRMSNorm(RMSNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.bias


@register("norm", "dyt")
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


@register("norm", "derf")
class Derf(DyT):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.erf(self.alpha * x + self.offset) * self.weight + self.bias


register("norm", "pytorch_layernorm")(nn.LayerNorm)
register("norm", "pytorch_rmsnorm")(nn.RMSNorm)
register("norm", "no_norm")(nn.Identity)
