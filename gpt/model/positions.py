"""How a model knows where a token is.

`forward` takes the embeddings and their positions, and returns the residual stream's start. If
there is a `rotate`, every layer applies it to its queries and keys.
"""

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
    """Turns channels i and i + D/2 of a head together, as Llama does. It has no weights.

    With a `fraction`, that share of the pairs spans all the wavelengths, and the rest do not turn.
    """

    def __init__(self, config: ModelConfig, fraction: float = 1.0) -> None:
        super().__init__()
        if not 0 < fraction <= 1:
            raise UserError(f"model.positions.fraction is {fraction}. Keep it in (0, 1].")
        self.base, self.fraction = config.rotary_base, fraction

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        width = heads.size(-1)
        turning = 2 * max(1, round(self.fraction * width / 2))
        channels = torch.arange(0, width, 2, device=heads.device)
        rates = self.base ** -(channels / turning)
        if turning < width:
            rates = rates * (channels < turning)
        angles = (positions[..., None] * rates).unsqueeze(-3)  # (1, T, D/2), after any B
        cos, sin = angles.cos(), angles.sin()
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        return (heads * cos + heads.roll(width // 2, -1) * sin).type_as(heads)
