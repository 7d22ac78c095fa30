"""A gptlab model. It needs only torch and transformers."""

from __future__ import annotations

from collections.abc import Callable
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing import NamedTuple
from typing import Any
from torch import Tensor, arange, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        return centred * torch.rsqrt(variance + self.eps) * self.weight + self.bias


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class ShiftedRMSNorm(RMSNorm):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.bias


class DyT(nn.Module):
    """Squashes each value alone. Nothing here lifts a faint input, so the embeddings are scaled."""

    scales_embeddings = True

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1))
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(self.alpha * x) * self.weight + self.bias


class Derf(DyT):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.erf(self.alpha * x + self.offset) * self.weight + self.bias


# Each entry is called with the width and eps.
NORMS: dict[str, Callable[[int, float], nn.Module]] = {
    "handrolled_layernorm": LayerNorm,
    "pytorch_layernorm": nn.LayerNorm,
    "handrolled_rmsnorm": RMSNorm,
    "pytorch_rmsnorm": nn.RMSNorm,
    "shifted_rmsnorm": ShiftedRMSNorm,
    "dyt": DyT,
    "derf": Derf,
    "no_norm": nn.Identity,
}


Turn = Callable[[Tensor], Tensor]


class LearnedPositions(nn.Embedding):
    def __init__(self, config: ModelConfig) -> None:
        shape = config.context_length, config.emb_dim
        super().__init__(*shape, _weight=torch.zeros(shape))

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Turn]:
        return x + self(positions), lambda heads: heads


class RotaryPositions(nn.Module):
    """Turns channels i and i + D/2 of a head together, as Llama does. It has no weights."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.base, self.head_dim = config.rotary_base, config.emb_dim // config.n_heads

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Turn]:
        rates = self.base ** -(torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim)
        angles = (positions[..., None] * rates).unsqueeze(-3)  # (1, T, D/2), after any B
        cos = torch.cat([angles.cos(), angles.cos()], -1)
        sin = torch.cat([-angles.sin(), angles.sin()], -1)

        def turn(heads: Tensor) -> Tensor:
            return (heads * cos + heads.roll(self.head_dim // 2, -1) * sin).type_as(heads)

        return x, turn


POSITIONS: dict[str, Callable[[ModelConfig], LearnedPositions | RotaryPositions]] = {
    "learned": LearnedPositions,
    "rotary": RotaryPositions,
}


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


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    inputs: int  # for each output


FEED_FORWARDS = {
    "gelu": Activation(gelu, 1),
    "squared_relu": Activation(squared_relu, 1),
    "swiglu": Activation(swiglu, 2),
}


def hidden_width(config: ModelConfig) -> int:
    """Every kind gets 8 D² weights: 4 D wide, or for a gated one 8 D / 3 to a multiple of 8."""
    if FEED_FORWARDS[config.feed_forward].inputs == 1:
        return 4 * config.emb_dim
    return 8 * max(1, round(config.emb_dim / 3))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation, inputs = FEED_FORWARDS[config.feed_forward]
        self.up = nn.Linear(config.emb_dim, inputs * hidden_width(config), bias=config.bias)
        self.out = nn.Linear(hidden_width(config), config.emb_dim, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activation(self.up(x)))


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


class GptlabConfig(PretrainedConfig):  # type: ignore[misc]
    # Under "gpt2", a missing trust_remote_code would load the wrong model with only a warning.
    model_type = "gptlab"
    attribute_map = {  # noqa: RUF012
        "hidden_size": "emb_dim",
        "max_position_embeddings": "context_length",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }


class GptlabForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = GptlabConfig
    base_model_prefix = "model"
    _no_split_modules = ("GPT",)

    def __init__(self, config: GptlabConfig) -> None:
        super().__init__(config)
        self.model = GPT(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.token_embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # the cache's name in earlier versions of transformers
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **unused: Any,
    ) -> CausalLMOutputWithPast:
        cache = past_key_values if cache is None else cache
        if use_cache and cache is None:
            cache = DynamicCache()
        mask = None
        if attention_mask is not None:
            keys = arange(attention_mask.size(1), device=input_ids.device)
            queries = keys[-input_ids.size(1) :, None]
            # Padding attends to itself, so that no row of the mask is empty.
            mask = (keys < queries) & attention_mask[:, None, None].bool() | (keys == queries)
        logits = self.model.logits(self.model.features(input_ids, cache, position_ids, mask))

        loss = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].float().mT, labels[:, 1:])
        return CausalLMOutputWithPast(loss, logits, cache)
