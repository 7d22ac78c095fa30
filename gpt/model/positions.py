"""How a model knows where a token is.

Each kind takes the embeddings and their positions. It returns the residual stream's start, and a
function that every layer applies to its queries and keys.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpt.config import ModelConfig

Turn = Callable[[Tensor], Tensor]


class LearnedPositions(nn.Embedding):
    def __init__(self, config: ModelConfig) -> None:
        shape = config.context_length, config.emb_dim
        super().__init__(*shape, _weight=torch.zeros(shape))

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Turn]:
        return x + self(positions), lambda heads: heads


class RotaryPositions(nn.Module):
    """Turns channels i and i + D/2 of a head together, as Llama does. It has no weights."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.base, self.head_dim = config.rotary_base, config.emb_dim // config.n_heads

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Turn]:
        rates = self.base ** -(torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim)
        angles = (positions[..., None] * rates).unsqueeze(-3)  # (1, T, D/2), after any B
        cos = torch.cat([angles.cos(), angles.cos()], -1)
        sin = torch.cat([-angles.sin(), angles.sin()], -1)

        def turn(heads: Tensor) -> Tensor:
            return (heads * cos + heads.roll(self.head_dim // 2, -1) * sin).type_as(heads)

        return x, turn


POSITIONS: dict[str, Callable[[ModelConfig], LearnedPositions | RotaryPositions]] = {
    "learned": LearnedPositions,
    "rotary": RotaryPositions,
}
