"""The architectures of llama.cpp that one of our models can be, and what they compute."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.hub.architectures import GELUS, LAYER_NORMS, RMS_NORMS, ROTARY, mismatches
from gpt.model.layouts import Layout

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
    interleaves: bool = False
    """Whether rotary positions pair channels 2i and 2i + 1, where ours pair i and i + D/2."""


def _rotary(norms: Values, networks: Values, **more: Values) -> dict[str, Values]:
    return {"norm_type": norms, "positions": ROTARY, "feed_forward": networks, **more}


NO, YES = (False,), (True,)
FAMILIES = [
    Family("gpt2", {"norm_type": LAYER_NORMS, "feed_forward": GELUS}, needs_biases=True),
    Family("llama", _rotary(RMS_NORMS, ("swiglu",)), interleaves=True),
    Family("qwen3", _rotary(RMS_NORMS, ("swiglu",), qk_norm=YES, bias=NO, qkv_bias=NO)),
    Family("arcee", _rotary(RMS_NORMS, ("squared_relu",), bias=NO, qkv_bias=NO), interleaves=True),
    Family("starcoder2", _rotary(LAYER_NORMS, GELUS), needs_biases=True),
    Family("stablelm", _rotary(LAYER_NORMS, ("swiglu",), bias=NO)),
    Family("nemotron", _rotary(LAYER_NORMS, ("squared_relu",))),
]


def family_of(config: ModelConfig) -> Family:
    nearest = min(FAMILIES, key=lambda family: len(mismatches(config, **family.allowed)))
    keys = mismatches(config, **nearest.allowed)
    if keys:
        settings = config.model_dump(include=set(keys))
        named = ", ".join(f"model.{key}={value}" for key, value in settings.items())
        raise UserError(
            f"llama.cpp cannot compute this model exactly: its nearest architecture, "
            f"{nearest.name}, does not have {named}. Export it without --gguf, for transformers."
        )
    return nearest


def logits(weights: Mapping[str, Tensor], config: ModelConfig, ids: Tensor) -> Tensor:
    """llama.cpp's forward pass, to check an export with. Q, K and V are separate matrices."""

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name: str, x: Tensor) -> Tensor:
        gain, shift = weights.get(f"{name}.weight"), weights.get(f"{name}.bias")
        if shift is not None:
            return F.layer_norm(x, x.shape[-1:], gain, shift, config.norm_eps)
        return x if gain is None else F.rms_norm(x, x.shape[-1:], gain, config.norm_eps)

    def heads(name: str, x: Tensor) -> Tensor:
        return linear(name, x).unflatten(-1, (-1, config.head_dim)).transpose(1, 2)

    def rotated(x: Tensor) -> Tensor:
        if config.positions != "rotary":
            return x
        rates = config.rotary_base ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        angles = torch.arange(ids.size(1))[:, None] * rates
        pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    x = weights["token_embd.weight"][ids]
    if config.positions != "rotary":
        x = x + weights["position_embd.weight"][: ids.size(1)]
    for number in range(config.n_layers):
        block = f"blk.{number}."
        normed = norm(block + "attn_norm", x)
        q = rotated(norm(block + "attn_q_norm", heads(block + "attn_q", normed)))
        k = rotated(norm(block + "attn_k_norm", heads(block + "attn_k", normed)))
        v = heads(block + "attn_v", normed)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(block + "attn_output", mixed.transpose(1, 2).flatten(2))
        hidden = linear(block + "ffn_up", norm(block + "ffn_norm", x))
        if config.feed_forward == "swiglu":
            gate, value = hidden.chunk(2, -1)
            hidden = F.silu(gate) * value
        elif config.feed_forward in GELUS:
            hidden = F.gelu(hidden, approximate="tanh")
        else:
            hidden = F.relu(hidden) ** 2
        x = x + linear(block + "ffn_down", hidden)
    return linear("output", norm("output_norm", x))
