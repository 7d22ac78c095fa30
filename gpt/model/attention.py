"""Causal self-attention. Shapes: B sequences of T tokens, width D, H heads."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.model.norms import RMSNorm
from gpt.model.registry import current_layer, register


class KVCache:
    """Each layer's keys and values so far, so that generation reads a token only once."""

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if past := self.layers.get(layer):
            keys, values = torch.cat([past[0], keys], 2), torch.cat([past[1], values], 2)
        self.layers[layer] = keys, values
        return keys, values

    def get_seq_length(self) -> int:
        return self.layers[0][0].size(2) if self.layers else 0


class Context(NamedTuple):
    """What a block passes on to its attention. The defaults stand for a whole, unpadded batch."""

    positions: Tensor | None = None
    """(T,), or (B, T) in a padded batch."""
    rotation: Callable[[Tensor, Tensor], Tensor] | None = None
    mask: Tensor | None = None
    """True where a query may see a key. None is the plain causal mask."""
    cache: KVCache | None = None

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply the model's positions to (B, H, T, D/H) queries or keys, if they act there."""
        if self.rotation is None or self.positions is None:
            return heads
        return self.rotation(heads, self.positions)


NO_CONTEXT = Context()


class HeadNorm(RMSNorm):
    """QK-norm. Under autocast its input is half precision, whose squares could overflow."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).type_as(x)


@register("attention", "softmax")
class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layer = current_layer() or 0
        self.stacked = {"qkv.weight": 3}
        self.n_heads = config.n_heads
        self.drop_rate = config.drop_rate
        self.qkv = nn.Linear(config.emb_dim, 3 * config.emb_dim, bias=config.qkv_bias)
        self.out = nn.Linear(config.emb_dim, config.emb_dim, bias=config.bias)
        head_norm = HeadNorm if config.qk_norm else nn.Identity
        self.q_norm = head_norm(config.emb_dim // config.n_heads, config.norm_eps)
        self.k_norm = head_norm(config.emb_dim // config.n_heads, config.norm_eps)

    def forward(self, x: Tensor, context: Context = NO_CONTEXT) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)  # (B, H, T, D/H)
            for part in self.qkv(x).chunk(3, dim=-1)
        )
        q, k = context.rotate(self.q_norm(q)), context.rotate(self.k_norm(k))
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        mask, dropout = context.mask, self.drop_rate if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))  # (B, T, D)
