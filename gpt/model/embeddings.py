"""The two ends of the model: embeddings turn token ids into vectors, and heads into logits."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.registry import register


class Table(nn.Embedding):
    """Draws no values on the meta device, where doing so would import PyTorch's slow compiler."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width, _weight=torch.empty(rows, width))
        if not self.weight.is_meta:
            self.reset_parameters()


@register("embedding", "table")
class TokenTable(Table):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.vocab_size, config.emb_dim)


@register("head", "linear")
class LinearHead(nn.Linear):
    def __init__(self, config: ModelConfig, bias: bool = False) -> None:
        super().__init__(config.emb_dim, config.vocab_size, bias)


@register("embedding", "low_rank")
class LowRankEmbedding(nn.Sequential):
    """A table of only `rank` channels, and then a linear layer up to the model's width."""

    def __init__(self, config: ModelConfig, rank: int = 128) -> None:
        _check_rank(rank, "model.embedding.rank")
        super().__init__(Table(config.vocab_size, rank), _up_projection(rank, config.emb_dim))

    def full_weight(self) -> Tensor:
        return cast(Tensor, self[0].weight) @ cast(Tensor, self[1].weight).T


@register("head", "low_rank")
class LowRankHead(nn.Sequential):
    """A linear layer down to `rank` channels, and then one up to the vocabulary."""

    def __init__(self, config: ModelConfig, rank: int = 128) -> None:
        _check_rank(rank, "model.head.rank")
        down = nn.Linear(config.emb_dim, rank, bias=False)
        super().__init__(down, _up_projection(rank, config.vocab_size))

    def full_weight(self) -> Tensor:
        return cast(Tensor, self[1].weight) @ cast(Tensor, self[0].weight)


def _check_rank(rank: int, key: str) -> None:
    if not 1 <= rank <= 2**16:
        raise UserError(f"{key} is {rank}. Set it to a number from 1 to 65,536.")


def _up_projection(rank: int, outputs: int) -> nn.Linear:
    """Weights of variance 1 / rank keep the input's scale, which `model.init` has decided."""
    layer = nn.Linear(rank, outputs, bias=False)
    if not layer.weight.is_meta:
        nn.init.normal_(layer.weight, std=rank**-0.5)
    return layer


def acts_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` runs `kind.forward` and nothing else."""
    has_hooks = len(module._forward_hooks) + len(module._forward_pre_hooks) > 0
    return type(module).forward is kind.forward and not has_hooks


def split_last_matmul(head: nn.Module, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Run `head` up to its last layer. If that is linear, return its input and its weight."""
    *earlier, last = cast(nn.Sequential, head) if acts_as(head, nn.Sequential) else [head]
    if not acts_as(last, nn.Linear):
        return None
    for layer in earlier:
        x = layer(x)
    linear = cast(nn.Linear, last)
    if linear.bias is None:
        return x, linear.weight
    # A bias is the weight of an extra input that is always 1. Seven zeros keep the rows aligned.
    extra_inputs = F.pad(torch.ones_like(x[..., :1]), (0, 7))
    extra_weights = F.pad(linear.bias[:, None], (0, 7))
    return torch.cat([x, extra_inputs], -1), torch.cat([linear.weight, extra_weights], 1)
