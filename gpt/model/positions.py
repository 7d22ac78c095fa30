"""How a model knows where a token is.

`forward` takes the embeddings and their positions, and returns the residual stream's start. If
there is a `rotation`, every layer applies the function that it returns to its queries and keys.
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
    """Turns channels i and i + D/2 of a head together, as Llama does. It has no weights.

    With a `fraction`, that share of the pairs spans all the wavelengths, and the rest do not turn.
    """

    def __init__(self, config: ModelConfig, fraction: float = 1.0) -> None:
        super().__init__()
        if not 0 < fraction <= 1:
            raise UserError(f"model.positions.fraction is {fraction}. Keep it in (0, 1].")
        self.base, self.width = config.rotary_base, config.head_dim
        self.turning = 2 * max(1, round(fraction * self.width / 2))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        return x

    def rotation(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        channels = torch.arange(0, self.width, 2, device=positions.device)
        rates = self.base ** -(channels / self.turning)
        if self.turning < self.width:
            rates = rates * (channels < self.turning)
        angles = (positions[..., None] * rates).unsqueeze(-3)  # (1, T, D/2), after any B
        cos = torch.cat([angles.cos(), angles.cos()], -1)
        sin = torch.cat([-angles.sin(), angles.sin()], -1)

        def rotate(heads: Tensor) -> Tensor:
            return (heads * cos + heads.roll(self.width // 2, -1) * sin).type_as(heads)

        return rotate
