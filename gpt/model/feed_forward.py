"""Feed-forward networks: the half of a block that works on each token alone."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.precision import for_matmul
from gpt.model.registry import register


@register("feed_forward", "gelu")
class FeedForward(nn.Module):
    inputs = 1  # how many values the activation takes for each that it returns

    def __init__(self, config: ModelConfig, expansion: float = 4) -> None:
        super().__init__()
        if not 0 < expansion <= 1024:
            raise UserError(f"model.feed_forward.expansion is {expansion}. Keep it in (0, 1024].")
        expanded = expansion * config.emb_dim
        hidden = max(1, round(expanded))
        if self.inputs > 1:
            # Two thirds of the width, rounded to a multiple of 8, gives about as many weights.
            hidden = 8 * max(1, round(expanded / 12))
        self.stacked = {"up.weight": self.inputs}
        self.up = nn.Linear(config.emb_dim, self.inputs * hidden, bias=config.bias)
        self.out = nn.Linear(hidden, config.emb_dim, bias=config.bias)

    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.up(for_matmul(x))))


@register("feed_forward", "handrolled_gelu")
class HandrolledGELU(FeedForward):
    def activation(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


@register("feed_forward", "squared_relu")
class SquaredReLU(FeedForward):
    def activation(self, x: Tensor) -> Tensor:
        positive = F.relu(x)
        return positive * positive  # autocast would run `square` in fp32, using twice the memory


@register("feed_forward", "swiglu")
class SwiGLU(FeedForward):
    inputs = 2

    def activation(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value
