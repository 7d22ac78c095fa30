"""The architectures of llama.cpp that one of our models can be, and what they compute."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.hub.architectures import mismatches, plain
from gpt.model.layouts import Layout

LAYER_NORMS = plain("handrolled_layernorm", "pytorch_layernorm")
RMS_NORMS = plain("handrolled_rmsnorm", "pytorch_rmsnorm")
GELUS = ("gelu", "handrolled_gelu")

Values = tuple[object, ...]

LAYOUT = Layout(
    "blk",
    {
        "token_embedding": "token_embd",
        "position_embedding": "position_embd",
        "final_norm": "output_norm",
        "head": "output",
    },
    {
        "attention.qkv": "attn_q attn_k attn_v",
        "attention.q": "attn_q",
        "attention.kv": "attn_k attn_v",
        "attention.q_norm": "attn_q_norm",
        "attention.k_norm": "attn_k_norm",
        "attention.out": "attn_output",
        "attention_norm": "attn_norm",
        "feed_forward_norm": "ffn_norm",
        "feed_forward.up": "ffn_up",
        "feed_forward.out": "ffn_down",
    },
)


@dataclass(frozen=True)
class Family:
    name: str
    allowed: dict[str, Values]
    needs_biases: bool = False
    turns_neighbours: bool = False
    """Whether rotary positions pair channels 2i and 2i + 1, where ours pair i and i + D/2."""


def _rotary(norms: Values, networks: Values, **more: Values) -> dict[str, Values]:
    return {"norm_type": norms, "positions": plain("rotary"), "feed_forward": networks, **more}


NO, YES = (False,), (True,)
FAMILIES = [
    Family("gpt2", {"norm_type": LAYER_NORMS, "feed_forward": GELUS}, needs_biases=True),
    Family("llama", _rotary(RMS_NORMS, ("swiglu",)), turns_neighbours=True),
    Family("qwen3", _rotary(RMS_NORMS, ("swiglu",), qk_norm=YES, bias=NO, qkv_bias=NO)),
    Family(
        "arcee", _rotary(RMS_NORMS, ("squared_relu",), bias=NO, qkv_bias=NO), turns_neighbours=True
    ),
    Family("starcoder2", _rotary(LAYER_NORMS, GELUS), needs_biases=True),
    Family("stablelm", _rotary(LAYER_NORMS, ("swiglu",), bias=NO)),
    Family("nemotron", _rotary(LAYER_NORMS, ("squared_relu",))),
]


def family_of(config: ModelConfig) -> Family:
    nearest = min(FAMILIES, key=lambda family: len(mismatches(config, **family.allowed)))
    if keys := mismatches(config, **nearest.allowed):
        settings = config.model_dump(include=set(keys))
        named = ", ".join(f"model.{key}={value}" for key, value in settings.items())
        raise UserError(
            f"llama.cpp cannot compute this model exactly: its nearest architecture, "
            f"{nearest.name}, does not have {named}. Export it without --gguf, for transformers."
        )
    return nearest


def logits(weights: Mapping[str, Tensor], config: ModelConfig, ids: Tensor) -> Tensor:
    """What all of them compute, from the weights under their names with Q, K and V apart."""

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name: str, x: Tensor) -> Tensor:
        gain, shift = weights.get(f"{name}.weight"), weights.get(f"{name}.bias")
        if shift is not None:
            return F.layer_norm(x, x.shape[-1:], gain, shift, config.norm_eps)
        return x if gain is None else F.rms_norm(x, x.shape[-1:], gain, config.norm_eps)

    def turned(heads: Tensor) -> Tensor:
        if config.positions != "rotary":
            return heads
        rates = config.rotary_base ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        angles = torch.arange(ids.size(1))[:, None] * rates
        pairs = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    x = weights["token_embd.weight"][ids]
    x = x if config.positions == "rotary" else x + weights["position_embd.weight"][: ids.size(1)]
    for block in (f"blk.{number}." for number in range(config.n_layers)):
        normed = norm(block + "attn_norm", x)
        q, k, v = (
            linear(f"{block}attn_{name}", normed)
            .unflatten(-1, (-1, config.head_dim))
            .transpose(1, 2)
            for name in "qkv"
        )
        q, k = turned(norm(block + "attn_q_norm", q)), turned(norm(block + "attn_k_norm", k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(block + "attn_output", mixed.transpose(1, 2).flatten(2))
        hidden = linear(block + "ffn_up", norm(block + "ffn_norm", x))
        if config.feed_forward == "swiglu":
            hidden = F.silu(hidden.chunk(2, -1)[0]) * hidden.chunk(2, -1)[1]
        else:
            is_gelu = config.feed_forward in GELUS
            hidden = F.gelu(hidden, approximate="tanh") if is_gelu else F.relu(hidden) ** 2
        x = x + linear(block + "ffn_down", hidden)
    return linear("output", norm("output_norm", x))
