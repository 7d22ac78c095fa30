"""How other libraries name and arrange the same weights, for both importing and exporting."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpt.config import ModelConfig
from gpt.model.build import empty_model

Weights = dict[str, Tensor]

# Our name for each of the sizes, and that of transformers' GPT-2.
SHAPE_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "n_positions",
    "emb_dim": "n_embd",
    "n_heads": "n_head",
    "n_layers": "n_layer",
    "norm_eps": "layer_norm_epsilon",
    "tie_weights": "tie_word_embeddings",
}


def gpt2_settings(config: ModelConfig) -> dict[str, Any]:
    settings = {theirs: getattr(config, ours) for ours, theirs in SHAPE_KEYS.items()}
    settings |= dict.fromkeys(["bos_token_id", "eos_token_id"], config.vocab_size - 1)
    return settings | dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], config.drop_rate)


def with_zero_biases(weights: Weights, *within: str) -> Weights:
    """Fill in the missing biases of the linear layers whose names contain one of `within`."""
    return {
        name.removesuffix("weight") + "bias": tensor.new_zeros(len(tensor))
        for name, tensor in weights.items()
        if tensor.ndim == 2 and any(part in name for part in within)
    } | weights


@dataclass(frozen=True)
class Layout:
    blocks: str
    """Their name for the list of blocks."""
    outside: dict[str, str]
    """Their name for each of our modules outside the blocks."""
    inside: dict[str, str]
    """The same inside a block. Names with spaces between them are stacked into one of ours."""
    transposed: bool = False
    """Whether a block's matrices are stored as (in, out)."""

    def names(self, ours: str) -> list[str]:
        module, _, kind = ours.rpartition(".")
        block = re.fullmatch(r"blocks\.(\d+)\.(.+)", module)
        if block:
            parts = self.inside.get(block[2], block[2]).split()
            return [f"{self.blocks}.{block[1]}.{part}.{kind}" for part in parts]
        top, _, rest = ours.partition(".")
        return [f"{self.outside[top]}.{rest}" if top in self.outside else ours]

    def write(self, weights: Mapping[str, Tensor]) -> Weights:
        return {
            theirs: self._oriented(ours, part).clone(memory_format=torch.contiguous_format)
            for ours, tensor in weights.items()
            for theirs, part in zip(self.names(ours), tensor.chunk(len(self.names(ours))))
        }

    def read(self, weights: Mapping[str, Tensor], config: ModelConfig) -> Weights:
        """Weights that `config` has no place for keep their names, for the caller to report."""
        found = dict(weights)
        for ours in empty_model(config).state_dict():
            if all(theirs in found for theirs in self.names(ours)):
                parts = [self._oriented(ours, found.pop(theirs)) for theirs in self.names(ours)]
                found[ours] = torch.cat(parts) if len(parts) > 1 else parts[0]
        return found

    def _oriented(self, ours: str, tensor: Tensor) -> Tensor:
        return tensor.t() if self.transposed and ours.startswith("blocks.") else tensor


GPT2 = Layout(
    "transformer.h",
    {
        "token_embedding": "transformer.wte",
        "position_embedding": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    {
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "feed_forward.up": "mlp.c_fc",
        "feed_forward.out": "mlp.c_proj",
    },
    transposed=True,
)

# Qwen3 uses these names too, and adds QK-norm.
LLAMA = Layout(
    "model.layers",
    {"token_embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"},
    {
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.q": "self_attn.q_proj",
        "attention.kv": "self_attn.k_proj self_attn.v_proj",
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.gate_proj mlp.up_proj",
        "feed_forward.out": "mlp.down_proj",
    },
)

STOCK_LAYOUTS = {"gpt2": GPT2, "llama": LLAMA, "qwen3": LLAMA}

# Raschka's "Build a Large Language Model (from Scratch)"
BOOK = Layout(
    "trf_blocks",
    {"token_embedding": "tok_emb", "position_embedding": "pos_emb", "head": "out_head"},
    {
        "attention_norm": "norm1",
        "attention.qkv": "att.W_query att.W_key att.W_value",
        "attention.out": "att.out_proj",
        "feed_forward_norm": "norm2",
        "feed_forward.router": "ff.router",
        "feed_forward.up": "ff.layers.0",
        "feed_forward.out": "ff.layers.2",
    },
)
