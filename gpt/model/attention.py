"""Causal self-attention. Shapes: B sequences of T tokens, width D, H heads."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.model.norms import RMSNorm
from gpt.model.positions import Turn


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


class HeadNorm(RMSNorm):
    """QK-norm. Under autocast its input is half precision, whose squares could overflow."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.n_heads = config.n_heads
        self.drop_rate = config.drop_rate
        self.qkv = nn.Linear(config.emb_dim, 3 * config.emb_dim, bias=config.qkv_bias)
        self.out = nn.Linear(config.emb_dim, config.emb_dim, bias=config.bias)
        head_norm = HeadNorm if config.qk_norm else nn.Identity
        self.q_norm = head_norm(config.emb_dim // config.n_heads, config.norm_eps)
        self.k_norm = head_norm(config.emb_dim // config.n_heads, config.norm_eps)

    def forward(self, x: Tensor, turn: Turn, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)  # (B, H, T, D/H)
            for part in self.qkv(x).chunk(3, dim=-1)
        )
        q, k = turn(self.q_norm(q)), turn(self.k_norm(k))
        if cache is not None:
            k, v = cache.update(k, v, self.layer)
        dropout = self.drop_rate if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))  # (B, T, D)
