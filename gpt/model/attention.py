"""Causal self-attention. Shapes: B sequences of T tokens, width D, H heads."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.cpu_attention import scaled_dot_product_attention
from gpt.model.precision import for_matmul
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


def unrotated(heads: Tensor) -> Tensor:
    return heads


class Context(NamedTuple):
    """What a block passes on to its attention. The defaults stand for a whole, unpadded batch."""

    positions: Tensor | None = None
    """(T,), or (B, T) in a padded batch."""
    rotate: Callable[[Tensor], Tensor] = unrotated
    """Applies the model's positions to (B, H, T, D/H) queries or keys, if they act there."""
    mask: Tensor | None = None
    """True where a query may see a key. None is the plain causal mask."""
    cache: KVCache | None = None
    shared: dict[str, Tensor] | None = None
    """What layers leave for later ones in this pass. `embeddings` is the first block's input."""

    def recall(self, name: str) -> Tensor:
        if name not in (self.shared or {}):
            raise UserError(
                f"A layer needs the first block's {name}, which the context brings. Take a "
                "`context` in your block and your attention, and pass it on."
            )
        return (self.shared or {})[name]


NO_CONTEXT = Context()


class HeadNorm(nn.Module):
    """QK-norm. Under autocast its input is half precision, whose squares could overflow."""

    def __init__(self, width: int, eps: float, has_gain: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if has_gain else None

    def forward(self, heads: Tensor) -> Tensor:
        x = heads.to(torch.promote_types(heads.dtype, torch.float32))
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        return (x if self.weight is None else x * self.weight).type_as(heads)


@register("attention", "softmax")
class Attention(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        scale: float | None = None,
        qk_gain: bool = True,
        value_residual: bool = False,
    ) -> None:
        """`scale` multiplies the scores. A value residual mixes in the first block's values."""
        super().__init__()
        if scale is not None and scale <= 0:
            raise UserError(f"model.attention.scale is {scale}. Make it positive.")
        self.layer = current_layer() or 0
        self.head_dim, self.group = config.head_dim, config.n_heads // config.kv_heads
        self.scale, self.drop_rate, self.has_value_residual = (
            scale,
            config.drop_rate,
            value_residual,
        )
        width = config.emb_dim
        if self.group == 1:
            self.qkv = nn.Linear(width, 3 * width, bias=config.qkv_bias)
            self.stacked = {"qkv.weight": 3}
        else:
            self.q = nn.Linear(width, width, bias=config.qkv_bias)
            self.kv = nn.Linear(width, 2 * width // self.group, bias=config.qkv_bias)
            self.stacked = {"kv.weight": 2}
        self.out = nn.Linear(width, width, bias=config.bias)
        head_norm = HeadNorm if config.qk_norm else nn.Identity
        self.q_norm = head_norm(self.head_dim, config.norm_eps, qk_gain)
        self.k_norm = head_norm(self.head_dim, config.norm_eps, qk_gain)
        if value_residual and self.layer:
            self.first_share = nn.Parameter(torch.full((1,), 0.5))

    def forward(self, x: Tensor, context: Context = NO_CONTEXT) -> Tensor:
        x = for_matmul(x)
        parts = (
            self.qkv(x).chunk(3, -1) if self.group == 1 else (self.q(x), *self.kv(x).chunk(2, -1))
        )
        q, k, v = (
            p.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for p in parts
        )  # (B, H, T, D/H)
        q, k = context.rotate(self.q_norm(q)), context.rotate(self.k_norm(k))
        if self.has_value_residual:
            v = self._with_first_values(v, context)
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        if self.group > 1:  # a copy, since not every fused kernel takes grouped queries
            k, v = (t[:, :, None].expand(-1, -1, self.group, -1, -1).flatten(1, 2) for t in (k, v))
        mask, dropout = context.mask, self.drop_rate if self.training else 0.0
        mixed = scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))  # (B, T, D)

    def _with_first_values(self, values: Tensor, context: Context) -> Tensor:
        if self.layer == 0:
            if context.shared is not None:
                context.shared["values"] = values
            return values
        first, share = context.recall("values"), self.first_share
        return ((1 - share) * values + share * first).type_as(values)
