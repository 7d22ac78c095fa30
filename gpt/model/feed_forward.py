"""The half of a block that works on each token alone."""

from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.model.registry import register


@register("feed_forward", "gelu")
class FeedForward(nn.Module):
    inputs = 1  # of the activation, for each of its outputs

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        # Every kind gets 8 D² weights: 4 D wide, or for a gated one 8 D / 3 to a multiple of 8.
        hidden = 4 * config.emb_dim if self.inputs == 1 else 8 * max(1, round(config.emb_dim / 3))
        self.stacked = {"up.weight": self.inputs}
        self.up = nn.Linear(config.emb_dim, self.inputs * hidden, bias=config.bias)
        self.out = nn.Linear(hidden, config.emb_dim, bias=config.bias)

    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.up(x)))


@register("feed_forward", "squared_relu")
class SquaredReLU(FeedForward):
    def activation(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


@register("feed_forward", "swiglu")
class SwiGLU(FeedForward):
    inputs = 2

    def activation(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value
