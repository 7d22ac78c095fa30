"""GPT-2. Shapes: B sequences of T tokens, width D, a vocabulary of V.

Under autocast only the branches' matrix products are half precision. The residual stream starts
as fp32 embeddings and stays fp32, so every norm sees fp32.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.model.attention import NO_CONTEXT, Context, KVCache
from gpt.model.registry import Place, factory_of, make, placed, register


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


@register("block", "standard")
class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = make("norm", config)
        self.attention = make("attention", config)
        self.feed_forward_norm = make("norm", config)
        self.feed_forward = make("feed_forward", config)
        is_peri = config.norm_placement == "peri"
        self.after_attention = make("norm", config) if is_peri else nn.Identity()
        self.after_feed_forward = make("norm", config) if is_peri else nn.Identity()
        self.dropout = nn.Dropout(config.drop_rate)

    def forward(self, x: Tensor, context: Context = NO_CONTEXT) -> Tensor:
        update = self.attention(self.attention_norm(x), context)
        x = x + self.dropout(self.after_attention(update.type_as(x)))
        update = self.feed_forward(self.feed_forward_norm(x))
        return x + self.dropout(self.after_feed_forward(update.type_as(x)))


class Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, seed: int = 0) -> None:
        """`seed` decides what the parts draw in their constructors."""
        super().__init__()
        self.config, self.seed = config, seed
        is_scaled = getattr(factory_of("norm", config.norm_type), "scales_embeddings", False)
        with placed(Place((seed,))):
            self.token_embedding = make("embedding", config)
            self.position_embedding = make("positions", config)
            self.embedding_scale = Scale() if is_scaled else nn.Identity()
            self.dropout = nn.Dropout(config.drop_rate)
            self.blocks = nn.ModuleList(make("block", config) for _ in range(config.n_layers))
            self.final_norm = make("norm", config)
            self.head = None if config.tie_weights else make("head", config)

    def forward(self, ids: Tensor) -> Tensor:
        """(B, T) token ids to (B, T, V) logits."""
        return self.logits(self.features(ids))

    def features(
        self,
        ids: Tensor,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """(B, T) token ids, which follow those in `cache`, to the head's (B, T, D) input.

        `positions` and `mask` are for padded batches; left out, they are the plain causal ones.
        """
        past = 0 if cache is None else cache.get_seq_length()
        seen = torch.arange(past + ids.size(1), device=ids.device)
        if positions is None:
            positions = seen[past:]
        if mask is None and past:
            mask = seen <= seen[past:, None]

        context = Context(positions, getattr(self.position_embedding, "rotate", None), mask, cache)
        x = self.position_embedding(self.token_embedding(ids), positions)
        x = self.dropout(self.embedding_scale(x))
        for block in self.blocks:
            x = block(x, context)
        return self.final_norm(x)

    def logits(self, features: Tensor) -> Tensor:
        if self.head is None:
            logits = F.linear(features, cast(Tensor, self.token_embedding.weight))
        else:
            logits = self.head(features)
        return soft_cap(logits, self.config.logit_cap)

    @property
    def head_weight(self) -> Tensor | None:
        """(V, D), if the head is nothing but a product with it, which the loss can then fuse."""
        head = self.head
        if head is None:
            return cast(Tensor, self.token_embedding.weight)
        is_plain = type(head).forward is nn.Linear.forward and not head._forward_hooks
        return cast(Tensor, head.weight) if is_plain and head.bias is None else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
