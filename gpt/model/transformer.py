"""GPT-2. Shapes: B sequences of T tokens, width D, a vocabulary of V.

Under autocast only the branches' matrix products are half precision. The residual stream is
fp32 unless `residual_precision` says otherwise, and every norm sees fp32.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.model.attention import NO_CONTEXT, Context, KVCache, unrotated
from gpt.model.logit_cap import LogitCap
from gpt.model.precision import narrowed_to_bf16, widened
from gpt.model.registry import Place, factory_of, kind_of, make, placed, register


@register("block", "standard")
class Block(nn.Module):
    def __init__(self, config: ModelConfig, shortcut: bool = False) -> None:
        """With a `shortcut`, its input is a learned mix of the stream and the embeddings."""
        super().__init__()
        self.shortcut = nn.Parameter(torch.tensor([1.0, 0.0])) if shortcut else None
        self.attention_norm = make("norm", config)
        self.attention = make("attention", config)
        self.feed_forward_norm = make("norm", config)
        self.feed_forward = make("feed_forward", config)
        is_peri = config.norm_placement == "peri"
        self.after_attention = make("norm", config) if is_peri else nn.Identity()
        self.after_feed_forward = make("norm", config) if is_peri else nn.Identity()
        self.dropout = nn.Dropout(config.drop_rate)

    def forward(self, x: Tensor, context: Context = NO_CONTEXT) -> Tensor:
        if self.shortcut is not None:
            of_stream, of_embeddings = self.shortcut.chunk(2)
            x = (of_stream * x + of_embeddings * context.recall("embeddings")).type_as(x)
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


def _acts_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    has_hooks = len(module._forward_hooks) + len(module._forward_pre_hooks) > 0
    return type(module).forward is kind.forward and not has_hooks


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
            self.embedding_norm = make("norm", config) if config.embedding_norm else nn.Identity()
        self.cap = LogitCap(config.logit_cap, config.logit_cap_curve)
        if config.residual_precision == "bf16":
            for norm in (module for module in self.modules() if kind_of(module) == "norm"):
                norm.register_forward_pre_hook(lambda _, inputs: widened(inputs[0]))
                norm.register_forward_hook(lambda _, __, x: narrowed_to_bf16(x))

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
        return self.features_of(self.token_embedding(ids), cache, positions, mask)

    def features_of(
        self,
        embeddings: Tensor,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        run_block: Callable[[nn.Module, Tensor, Context], Tensor] | None = None,
    ) -> Tensor:
        """The same from (B, T, D) embeddings. `run_block` takes the place of calling each block."""
        past = 0 if cache is None else cache.get_seq_length()
        seen = torch.arange(past + embeddings.size(1), device=embeddings.device)
        if positions is None:
            positions = seen[past:]
        if mask is None and past:
            mask = seen <= seen[past:, None]

        x = self.embedding_scale(self.position_embedding(widened(embeddings), positions))
        x = self.dropout(self.embedding_norm(x))
        if self.config.residual_precision == "bf16":
            x = narrowed_to_bf16(x)
        rotation = getattr(self.position_embedding, "rotation", None)
        rotate = unrotated if rotation is None else rotation(positions)
        context = Context(positions, rotate, mask, cache, {"embeddings": x})
        for block in self.blocks:
            x = run_block(block, x, context) if run_block else block(x, context)
        return self.final_norm(x)

    def logits(self, features: Tensor) -> Tensor:
        if self.head is None:
            return self.cap(F.linear(features, cast(Tensor, self.token_embedding.weight)))
        return self.cap(self.head(features))

    def last_matmul(self, features: Tensor) -> tuple[Tensor, Tensor] | None:
        """(B, T, R) and (V, R), whose product is the logits before their cap.

        The loss can then be fused with it. None if the head does not end in a linear layer.
        """
        head = self.head
        if head is None:
            return features, cast(Tensor, self.token_embedding.weight)
        *first, last = cast(nn.Sequential, head) if _acts_as(head, nn.Sequential) else [head]
        if not _acts_as(last, nn.Linear):
            return None
        for layer in first:
            features = layer(features)
        weight, bias = cast(Tensor, last.weight), cast(Tensor | None, last.bias)
        if bias is None:
            return features, weight
        # The bias is the weight of a feature that is always 1. Zeros keep the rows aligned.
        ones = F.pad(torch.ones_like(features[..., :1]), (0, 7))
        return torch.cat([features, ones], -1), torch.cat([weight, F.pad(bias[:, None], (0, 7))], 1)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
