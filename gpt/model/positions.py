"""How a model knows where a token is.

`forward` takes the embeddings and their positions, and returns the first block's input. A part may
also have a `rotation` method. It returns a function that attention applies to queries and keys.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.embeddings import Table
from gpt.model.registry import register


@register("positions", "learned")
class LearnedPositions(Table):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.context_length, config.emb_dim)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:  # type: ignore[override]
        return x + super().forward(positions)


@register("positions", "rotary")
class RotaryPositions(nn.Module):
    """RoPE. It rotates channels i and i + D/2 of a head as a pair, as Llama does.

    Only a `fraction` of the pairs rotate. They still cover the whole range of wavelengths.
    """

    def __init__(self, config: ModelConfig, fraction: float = 1.0) -> None:
        super().__init__()
        if not 0 < fraction <= 1:
            raise UserError(f"model.positions.fraction is {fraction}. Keep it in (0, 1].")
        self.base = config.rotary_base
        self.width = config.head_dim
        self.rotated_width = 2 * max(1, round(fraction * self.width / 2))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def rotation(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        channels = torch.arange(0, self.width, 2, device=positions.device)
        frequencies = self.base ** -(channels / self.rotated_width)
        if self.rotated_width < self.width:
            frequencies = frequencies * (channels < self.rotated_width)
        angles = (positions[..., None] * frequencies).unsqueeze(-3)  # ([B,] 1, T, D/2)
        cos = torch.cat([angles.cos(), angles.cos()], -1)
        sin = torch.cat([-angles.sin(), angles.sin()], -1)

        def rotate(heads: Tensor) -> Tensor:
            return (heads * cos + heads.roll(self.width // 2, -1) * sin).type_as(heads)

        return rotate
