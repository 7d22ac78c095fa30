"""The half of a block that works on each token alone."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    inputs: int  # for each output


FEED_FORWARDS = {
    "gelu": Activation(gelu, 1),
    "squared_relu": Activation(squared_relu, 1),
    "swiglu": Activation(swiglu, 2),
}


def hidden_width(config: ModelConfig) -> int:
    """Every kind gets 8 D² weights: 4 D wide, or for a gated one 8 D / 3 to a multiple of 8."""
    if FEED_FORWARDS[config.feed_forward].inputs == 1:
        return 4 * config.emb_dim
    return 8 * max(1, round(config.emb_dim / 3))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation, inputs = FEED_FORWARDS[config.feed_forward]
        self.up = nn.Linear(config.emb_dim, inputs * hidden_width(config), bias=config.bias)
        self.out = nn.Linear(hidden_width(config), config.emb_dim, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.up(x)))
