"""The GPT model: embeddings, a stack of blocks, a final norm and a head.

`make("norm", config)` builds the norm that the config names, and likewise for every other kind of
part. The defaults give GPT-2.

Shapes: B sequences of T tokens, width D, a vocabulary of V.

Under autocast, only the matmuls run in half precision. Every norm sees fp32, and so does the
residual stream unless `residual_precision` says otherwise.
"""

import inspect
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.model.attention import NO_CONTEXT, Context, KVCache, no_rotation
from gpt.model.embeddings import split_last_matmul
from gpt.model.logit_cap import LogitCap
from gpt.model.norms import make_embedding_scale
from gpt.model.precision import downcast_to_bf16, keep_norms_in_fp32, upcast
from gpt.model.registry import Place, make, placed, register


@register("block", "standard")
class Block(nn.Module):
    """Attention and then a feed-forward network. Each adds its output to the residual stream."""

    def __init__(self, config: ModelConfig, shortcut: bool = False) -> None:
        """With `shortcut`, the block's input is a learned mix of the stream and the embeddings."""
        super().__init__()
        self.shortcut = nn.Parameter(torch.tensor([1.0, 0.0])) if shortcut else None
        self.attention_norm = make("norm", config)
        self.attention = make("attention", config)
        self.feed_forward_norm = make("norm", config)
        self.feed_forward = make("feed_forward", config)
        has_output_norms = config.norm_placement == "peri"
        self.after_attention = make("norm", config) if has_output_norms else nn.Identity()
        self.after_feed_forward = make("norm", config) if has_output_norms else nn.Identity()
        self.dropout = nn.Dropout(config.drop_rate)

        arguments = inspect.signature(self.feed_forward.forward).parameters
        self.feed_forward_takes_context = "context" in arguments

    def forward(self, x: Tensor, context: Context = NO_CONTEXT) -> Tensor:
        if self.shortcut is not None:
            stream_weight, embedding_weight = self.shortcut.chunk(2)
            x = (stream_weight * x + embedding_weight * context.recall("embeddings")).type_as(x)

        update = self.attention(self.attention_norm(x), context)
        x = x + self.dropout(self.after_attention(update.type_as(x)))

        if self.feed_forward_takes_context:
            update = self.feed_forward(self.feed_forward_norm(x), context=context)
        else:
            update = self.feed_forward(self.feed_forward_norm(x))
        return x + self.dropout(self.after_feed_forward(update.type_as(x)))


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, seed: int = 0) -> None:
        """Use `build_model` to get a model whose weights follow `config.init`."""
        super().__init__()
        self.config = config
        self.seed = seed
        with placed(Place((seed,))):  # seeds each part's constructor by its place in the model
            self.token_embedding = make("embedding", config)
            self.position_embedding = make("positions", config)
            self.embedding_scale = make_embedding_scale(config)
            self.dropout = nn.Dropout(config.drop_rate)
            self.blocks = nn.ModuleList(make("block", config) for _ in range(config.n_layers))
            self.final_norm = make("norm", config)
            self.head = None if config.tie_weights else make("head", config)
            self.embedding_norm = make("norm", config) if config.embedding_norm else nn.Identity()
        self.cap = LogitCap(config.logit_cap, config.logit_cap_curve)
        if config.residual_precision == "bf16":
            keep_norms_in_fp32(self)

    def forward(self, ids: Tensor) -> Tensor:
        """Turn (B, T) token ids into (B, T, V) logits. Training's loss is in objective.py."""
        return self.logits(self.features(ids))

    def features(
        self,
        ids: Tensor,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        document_ids: Tensor | None = None,
    ) -> Tensor:
        """Turn (B, T) token ids into the head's (B, T, D) input. `Context` explains the rest."""
        embeddings = self.token_embedding(ids)
        return self.features_of(
            embeddings, cache, positions, mask, ids=ids, document_ids=document_ids
        )

    def features_of(
        self,
        embeddings: Tensor,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        run_block: Callable[[nn.Module, Tensor, Context], Tensor] | None = None,
        *,
        ids: Tensor | None = None,
        document_ids: Tensor | None = None,
    ) -> Tensor:
        """The same, from (B, T, D) embeddings. Exports wrap each block's call with `run_block`."""
        # The new tokens come after those in the cache.
        cached = 0 if cache is None else cache.get_seq_length()
        all_positions = torch.arange(cached + embeddings.size(1), device=embeddings.device)
        if positions is None:
            positions = all_positions[cached:]
        if mask is None and cached:
            mask = all_positions <= all_positions[cached:, None]

        x = self.position_embedding(upcast(embeddings), positions)
        x = self.dropout(self.embedding_norm(self.embedding_scale(x)))
        if self.config.residual_precision == "bf16":
            x = downcast_to_bf16(x)

        rotation = getattr(self.position_embedding, "rotation", None)
        rotate = no_rotation if rotation is None else rotation(positions)
        context = Context(positions, rotate, mask, cache, {"embeddings": x}, ids, document_ids)
        for block in self.blocks:
            x = run_block(block, x, context) if run_block else block(x, context)
        return self.final_norm(x)

    def logits(self, features: Tensor) -> Tensor:
        """Apply the head. With tied weights, the token embeddings are the head."""
        if self.head is None:
            return self.cap(F.linear(features, cast(Tensor, self.token_embedding.weight)))
        return self.cap(self.head(features))

    def last_matmul(self, features: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return `inputs` and `weight` such that the uncapped logits are `inputs @ weight.T`.

        The loss uses them to avoid holding all the logits at once. Returns None if the head does
        not end in a linear layer.
        """
        if self.head is None:
            return features, cast(Tensor, self.token_embedding.weight)
        return split_last_matmul(self.head, features)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
