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
from gpt.model.positions import POSITIONS, Turn


def make_norm(config: ModelConfig) -> nn.Module:
    return NORMS[config.norm_type](config.emb_dim, config.norm_eps)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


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

    def forward(self, x: Tensor, turn: Turn, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        update = self.attention(self.attention_norm(x), turn, mask, cache)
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
        # Blank, as `build_model` fills it. Drawing on the meta device would load torch's compiler.
        blank = torch.zeros(vocabulary, width)
        self.token_embedding = nn.Embedding(vocabulary, width, _weight=blank)
        self.position_embedding = POSITIONS[config.positions](config)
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

        x, turn = self.position_embedding.place(self.token_embedding(ids), positions)
        x = self.dropout(self.embedding_scale(x))
        for block in self.blocks:
            x = block(x, turn, mask, cache)
        return self.final_norm(x)

    def logits(self, features: Tensor) -> Tensor:
        return soft_cap(F.linear(features, self.head_weight), self.config.logit_cap)

    @property
    def head_weight(self) -> Tensor:
        return (self.token_embedding if self.head is None else self.head).weight  # (V, D)
