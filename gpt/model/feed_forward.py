"""The half of a block that works on each token alone."""

from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.precision import for_matmul
from gpt.model.registry import register


@register("feed_forward", "gelu")
class FeedForward(nn.Module):
    inputs = 1  # of the activation, for each of its outputs

    def __init__(self, config: ModelConfig, expansion: float = 4) -> None:
        super().__init__()
        if not 0 < expansion <= 1024:
            raise UserError(f"model.feed_forward.expansion is {expansion}. Keep it in (0, 1024].")
        # A gated one is two thirds as wide, to a multiple of 8, and so has as many weights.
        wide = expansion * config.emb_dim
        hidden = max(1, round(wide)) if self.inputs == 1 else 8 * max(1, round(wide / 12))
        self.stacked = {"up.weight": self.inputs}
        self.up = nn.Linear(config.emb_dim, self.inputs * hidden, bias=config.bias)
        self.out = nn.Linear(hidden, config.emb_dim, bias=config.bias)

    def activation(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.up(for_matmul(x))))


@register("feed_forward", "squared_relu")
class SquaredReLU(FeedForward):
    def activation(self, x: Tensor) -> Tensor:
        positive = F.relu(x)
        return positive * positive  # autocast would make `square` fp32, and twice the bytes


@register("feed_forward", "swiglu")
class SwiGLU(FeedForward):
    inputs = 2

    def activation(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value
