"""Embeddings and a head that pass through `rank` channels, and so have far fewer weights."""

from typing import cast

from torch import Tensor, nn

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.embeddings import Table
from gpt.model.registry import register


def _from_rank(rank: int, outputs: int) -> nn.Linear:
    """Its variance of 1 / rank keeps the size of its input, whatever `model.init` made that."""
    layer = nn.Linear(rank, outputs, bias=False)
    if not layer.weight.is_meta:
        nn.init.normal_(layer.weight, std=rank**-0.5)
    return layer


def _checked(rank: int, key: str) -> int:
    if not 1 <= rank <= 2**16:
        raise UserError(f"model.{key}.rank is {rank}. Set it to a number from 1 to 65,536.")
    return rank


@register("embedding", "low_rank")
class LowRankEmbedding(nn.Sequential):
    def __init__(self, config: ModelConfig, rank: int = 128) -> None:
        table = Table(config.vocab_size, _checked(rank, "embedding"))
        super().__init__(table, _from_rank(rank, config.emb_dim))

    def full_weight(self) -> Tensor:
        return cast(Tensor, self[0].weight) @ cast(Tensor, self[1].weight).T


@register("head", "low_rank")
class LowRankHead(nn.Sequential):
    def __init__(self, config: ModelConfig, rank: int = 128) -> None:
        down = nn.Linear(config.emb_dim, _checked(rank, "head"), bias=False)
        super().__init__(down, _from_rank(rank, config.vocab_size))

    def full_weight(self) -> Tensor:
        return cast(Tensor, self[1].weight) @ cast(Tensor, self[0].weight)
