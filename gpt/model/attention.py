"""Causal self-attention. Shapes: B sequences of T tokens, width D, H heads."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.cpu_attention import scaled_dot_product_attention
from gpt.model.norms import HeadNorm
from gpt.model.precision import for_matmul
from gpt.model.registry import current_layer, register


class KVCache:
    """Each layer's keys and values so far, so that generation reads each token only once."""

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if layer in self.layers:
            past_keys, past_values = self.layers[layer]
            keys = torch.cat([past_keys, keys], 2)
            values = torch.cat([past_values, values], 2)
        self.layers[layer] = keys, values
        return keys, values

    def get_seq_length(self) -> int:
        return self.layers[0][0].size(2) if self.layers else 0


def no_rotation(heads: Tensor) -> Tensor:
    return heads


class Context(NamedTuple):
    """What a block may need besides x. The defaults describe a batch with no padding or cache."""

    positions: Tensor | None = None
    """Each token's position: (T,), or (B, T) in a padded batch."""
    rotate: Callable[[Tensor], Tensor] = no_rotation
    """Applies rotary positions, if the model has them, to (B, H, T, D/H) queries or keys."""
    mask: Tensor | None = None
    """True where a query may see a key. None means the usual causal mask."""
    cache: KVCache | None = None
    """The keys and values of the tokens before x, during generation."""
    shared: dict[str, Tensor] | None = None
    """Tensors that layers leave for later layers. `embeddings` is the first block's input."""
    ids: Tensor | None = None
    """The (B, T) token ids of x. None if the model was given embeddings instead of ids."""
    document_ids: Tensor | None = None
    """(B, T) numbers that are equal for the tokens of one document, if the caller gave them."""

    def recall(self, name: str) -> Tensor:
        if self.shared is None or name not in self.shared:
            raise UserError(
                f"A layer needs the first block's {name}, which it gets from the context. Add a "
                "`context` argument to `forward` in your block and your attention, and pass it on."
            )
        return self.shared[name]


NO_CONTEXT = Context()


@register("attention", "softmax")
class Attention(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        scale: float | None = None,  # multiplies the scores; None means 1 / √(D/H)
        qk_gain: bool = True,  # give QK-norm a learned gain
        value_residual: bool = False,  # mix the first block's values into this block's
    ) -> None:
        super().__init__()
        if scale is not None and scale <= 0:
            raise UserError(f"model.attention.scale is {scale}. Make it positive.")
        self.layer = current_layer() or 0
        self.head_dim = config.head_dim
        self.group = config.n_heads // config.kv_heads  # query heads for each key and value head
        self.scale = scale
        self.drop_rate = config.drop_rate
        self.has_value_residual = value_residual

        width = config.emb_dim
        if self.group == 1:
            self.qkv = nn.Linear(width, 3 * width, bias=config.qkv_bias)
            self.stacked = {"qkv.weight": 3}  # tells Muon that this is three matrices
        else:
            self.q = nn.Linear(width, width, bias=config.qkv_bias)
            self.kv = nn.Linear(width, 2 * width // self.group, bias=config.qkv_bias)
            self.stacked = {"kv.weight": 2}
        self.out = nn.Linear(width, width, bias=config.bias)
        head_norm = HeadNorm if config.qk_norm else nn.Identity
        self.q_norm = head_norm(self.head_dim, config.norm_eps, qk_gain)
        self.k_norm = head_norm(self.head_dim, config.norm_eps, qk_gain)
        if value_residual and self.layer > 0:
            self.first_share = nn.Parameter(torch.full((1,), 0.5))

    def forward(self, x: Tensor, context: Context = NO_CONTEXT) -> Tensor:
        x = for_matmul(x)
        if self.group == 1:
            q, k, v = self.qkv(x).chunk(3, -1)
        else:
            q = self.q(x)
            k, v = self.kv(x).chunk(2, -1)
        q, k, v = self._split_heads(q), self._split_heads(k), self._split_heads(v)
        q = context.rotate(self.q_norm(q))
        k = context.rotate(self.k_norm(k))
        if self.has_value_residual:
            v = self._mix_in_first_values(v, context)
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        if self.group > 1:
            k, v = self._repeat_heads(k), self._repeat_heads(v)

        dropout = self.drop_rate if self.training else 0.0
        is_causal = context.mask is None
        y = scaled_dot_product_attention(
            q, k, v, context.mask, dropout, is_causal, scale=self.scale
        )
        return self.out(y.transpose(1, 2).flatten(2))  # (B, H, T, D/H) to (B, T, D)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # (B, T, D) to (B, H, T, D/H)

    def _repeat_heads(self, x: Tensor) -> Tensor:
        """Give each query head its own copy, because not every fused kernel can share them."""
        return x[:, :, None].expand(-1, -1, self.group, -1, -1).flatten(1, 2)

    def _mix_in_first_values(self, v: Tensor, context: Context) -> Tensor:
        if self.layer == 0:
            if context.shared is not None:
                context.shared["values"] = v
            return v
        return ((1 - self.first_share) * v + self.first_share * context.recall("values")).type_as(v)
