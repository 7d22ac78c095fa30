"""Group norm over each token's own channels. torch's would also pool over later tokens."""

import torch
from torch import Tensor, nn

from gpt.errors import UserError
from gpt.model.registry import register


@register("norm", "group_norm")
class GroupNorm(nn.Module):
    def __init__(self, width: int, eps: float, groups: int = 4) -> None:
        super().__init__()
        if groups < 1 or width % groups or groups == width:
            fits = ", ".join(str(n) for n in range(1, min(width, 65)) if width % n == 0)
            raise UserError(
                f"model.norm_type.groups ({groups}) does not cut a width of {width} into equal "
                f"groups of two or more channels. Numbers that do: {fits}."
            )
        self.eps, self.groups = eps, groups
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        grouped = x.unflatten(-1, (self.groups, -1))
        normed = nn.functional.layer_norm(grouped, grouped.shape[-1:], eps=self.eps)
        return normed.flatten(-2) * self.weight + self.bias
