"""Normalisation layers. Each one is constructed with the width and eps.

Every norm calls its gain `weight` and its shift `bias`, as PyTorch does, so the hand-rolled and
built-in forms load each other's checkpoints.
"""

import torch
from torch import Tensor, nn

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.registry import factory_of, register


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


@register("norm", "group_norm")
class GroupNorm(nn.Module):
    """Over each token's own channels. PyTorch's GroupNorm would also average over later tokens."""

    def __init__(self, width: int, eps: float, groups: int = 4) -> None:
        super().__init__()
        if groups < 1 or width % groups or groups == width:
            divisors = ", ".join(str(n) for n in range(1, min(width, 65)) if width % n == 0)
            raise UserError(
                f"model.norm_type.groups ({groups}) does not split a width of {width} into equal "
                f"groups of two or more channels. Numbers that do: {divisors}."
            )
        self.eps = eps
        self.groups = groups
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        grouped = x.unflatten(-1, (self.groups, -1))
        normed = nn.functional.layer_norm(grouped, grouped.shape[-1:], eps=self.eps)
        return normed.flatten(-2) * self.weight + self.bias


@register("norm", "dyt")
class DyT(nn.Module):
    """Dynamic tanh. Unlike a true norm it leaves a small input small, so embeddings are scaled."""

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


class HeadNorm(nn.Module):
    """QK-norm: an RMSNorm of each head. It works in fp32, as squares of fp16 could overflow."""

    def __init__(self, width: int, eps: float, has_gain: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if has_gain else None

    def forward(self, heads: Tensor) -> Tensor:
        x = heads.to(torch.promote_types(heads.dtype, torch.float32))
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        return (x if self.weight is None else x * self.weight).type_as(heads)


class Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def make_embedding_scale(config: ModelConfig) -> nn.Module:
    """A learned factor on the embeddings if the model's norm needs one, as DyT does."""
    norm = factory_of("norm", config.norm_type)
    return Scale() if getattr(norm, "scales_embeddings", False) else nn.Identity()
