"""The form that a model takes in transformers: a stock class where it is one exactly."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt.config import ModelConfig
from gpt.model.feed_forward import hidden_width
from gpt.model.layouts import GPT2, LLAMA, SHAPE_KEYS, Weights, gpt2_settings, with_zero_biases
from gpt.model.transformer import GPT

CODE_FILE = "modeling_gptlab.py"
# In order of dependence. Between them they may import only each other, and ModelConfig as a type.
BUNDLED = (
    "model/norms.py",
    "model/positions.py",
    "model/attention.py",
    "model/feed_forward.py",
    "model/transformer.py",
    "hub/remote_code.py",
)
# Keys that any class can hold, or that do not change what the weights compute.
NEUTRAL_KEYS = {*SHAPE_KEYS, "drop_rate", "init", "zero_init", "qkv_bias", "bias", "rotary_base"}


@dataclass(frozen=True)
class Architecture:
    settings: dict[str, Any]
    weights: Weights
    code: str | None = None


def architecture(model: GPT) -> Architecture:
    config, weights = model.config, dict(model.state_dict())
    if _is_only(config, norm_type=("handrolled_layernorm", "pytorch_layernorm")):
        return _as_gpt2(config, weights)
    if _is_only(
        config,
        norm_type=("handrolled_rmsnorm", "pytorch_rmsnorm"),
        positions=("rotary",),
        feed_forward=("swiglu",),
        qk_norm=(False,) if config.bias else (False, True),  # Qwen3's feed-forward has no bias
    ):
        return _as_llama(config, weights)
    return _as_remote_code(config, weights)


def _is_only(config: ModelConfig, **allowed: tuple[object, ...]) -> bool:
    """Whether each key has one of its allowed values. Any other, a future one too, its default."""
    return all(
        getattr(config, key) in allowed.get(key, (field.default,))
        for key, field in ModelConfig.model_fields.items()
        if key in allowed or key not in NEUTRAL_KEYS
    )


def _as_gpt2(config: ModelConfig, weights: Weights) -> Architecture:
    settings = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    weights = with_zero_biases(weights, ".attention.", ".feed_forward.")
    return Architecture(settings | gpt2_settings(config), GPT2.write(weights))


def _as_llama(config: ModelConfig, weights: Weights) -> Architecture:
    family, attention_bias = "Qwen3" if config.qk_norm else "Llama", config.bias or config.qkv_bias
    settings = {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context_length,
        "hidden_size": config.emb_dim,
        "intermediate_size": hidden_width(config),
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.n_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rotary_base,
        "attention_bias": attention_bias,
        "mlp_bias": config.bias,
        "tie_word_embeddings": config.tie_weights,
    }
    weights = with_zero_biases(weights, ".attention.") if attention_bias else weights
    return Architecture(settings, LLAMA.write(weights))


def _as_remote_code(config: ModelConfig, weights: Weights) -> Architecture:
    module = CODE_FILE.removesuffix(".py")
    settings = {
        "model_type": "gptlab",
        "architectures": ["GptlabForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{module}.GptlabConfig",
            "AutoModelForCausalLM": f"{module}.GptlabForCausalLM",
        },
    }
    renamed = {f"model.{name}": tensor for name, tensor in weights.items()}
    return Architecture(settings | config.model_dump(), renamed, _bundle())


def _bundle() -> str:
    """The model's own source as one file, so that an export cannot drift from what was trained."""
    imports: dict[str, None] = {}
    bodies = []
    for name in BUNDLED:
        source = (Path(__file__).parents[1] / name).read_text("utf-8")
        heads = [n for n in ast.parse(source).body if isinstance(n, ast.Import | ast.ImportFrom)]
        lines = map(ast.unparse, heads)
        imports |= dict.fromkeys(line for line in lines if not line.startswith("from gpt."))
        bodies.append("\n".join(source.splitlines()[heads[-1].end_lineno :]).strip())
    head = '"""A gptlab model. It needs only torch and transformers."""\n\n'
    head += "\n".join(["from __future__ import annotations\n", *imports])
    return "\n\n\n".join([head, *bodies]) + "\n"
