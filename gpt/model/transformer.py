"""GPT-2. Shapes: B sequences of T tokens, width D, a vocabulary of V.

Under autocast only the branches' matrix products are half precision. The residual stream starts
as fp32 embeddings and stays fp32, so every norm sees fp32.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.model.attention import Attention, KVCache
from gpt.model.feed_forward import FeedForward
from gpt.model.norms import NORMS


def make_norm(config: ModelConfig) -> nn.Module:
    return NORMS[config.norm_type](config.emb_dim, config.norm_eps)


def make_embedding(rows: int, width: int) -> nn.Embedding:
    """Blank, as `build_model` fills it. Drawing on the meta device would load torch's compiler."""
    return nn.Embedding.from_pretrained(torch.zeros(rows, width), freeze=False)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = Attention(config, layer)
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = FeedForward(config)
        is_peri = config.norm_placement == "peri"
        self.after_attention = make_norm(config) if is_peri else nn.Identity()
        self.after_feed_forward = make_norm(config) if is_peri else nn.Identity()
        self.dropout = nn.Dropout(config.drop_rate)

    def forward(self, x: Tensor, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        update = self.attention(self.attention_norm(x), mask, cache)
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
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width, vocabulary = config.emb_dim, config.vocab_size
        self.token_embedding = make_embedding(vocabulary, width)
        self.position_embedding = make_embedding(config.context_length, width)
        is_scaled = getattr(NORMS[config.norm_type], "scales_embeddings", False)
        self.embedding_scale = Scale() if is_scaled else nn.Identity()
        self.dropout = nn.Dropout(config.drop_rate)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.final_norm = make_norm(config)
        self.head = None if config.tie_weights else nn.Linear(width, vocabulary, bias=False)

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

        x = self.token_embedding(ids) + self.position_embedding(positions)
        x = self.dropout(self.embedding_scale(x))
        for block in self.blocks:
            x = block(x, mask, cache)
        return self.final_norm(x)

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.head_weight)

    @property
    def head_weight(self) -> Tensor:
        return (self.token_embedding if self.head is None else self.head).weight  # (V, D)
