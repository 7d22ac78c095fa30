"""How a model knows where a token is.

`forward` takes the embeddings and their positions, and returns the residual stream's start. If
there is a `rotate`, every layer applies it to its queries and keys.
"""

import torch
from torch import Tensor, nn

from gpt.config import ModelConfig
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
    """Turns channels i and i + D/2 of a head together, as Llama does. It has no weights."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.base = config.rotary_base

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        width = heads.size(-1)
        rates = self.base ** -(torch.arange(0, width, 2, device=heads.device) / width)
        angles = (positions[..., None] * rates).unsqueeze(-3)  # (1, T, D/2), after any B
        cos, sin = angles.cos(), angles.sin()
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        return (heads * cos + heads.roll(width // 2, -1) * sin).type_as(heads)
