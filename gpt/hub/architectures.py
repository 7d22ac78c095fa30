"""Convert a model for transformers: to a built-in class if one fits, or else to its own class."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gpt.config import ModelConfig
from gpt.config.choice import NETWORK_KINDS, PART_KEYS, Choice, chosen
from gpt.errors import UserError
from gpt.model.embeddings import LowRankEmbedding, LowRankHead
from gpt.model.layouts import GPT2, LLAMA, SHAPE_KEYS, Weights, gpt2_settings, with_zero_biases
from gpt.model.registry import factory_of, is_ours
from gpt.model.transformer import GPT
from gpt.parts.checks.traits import is_incremental
from gpt.parts.code import Code, module_name
from gpt.parts.extract import link_parts
from gpt.parts.importer import run_code
from gpt.parts.linker import Linker
from gpt.parts.modules import package_sources, users_sources
from gpt.parts.provenance import PACKAGE

CODE_FILE = "modeling_gptlab.py"
AUTO_CLASSES = {
    "AutoConfig": "GptlabConfig",
    "AutoModel": "GptlabModel",
    "AutoModelForCausalLM": "GptlabForCausalLM",
    "AutoModelForSequenceClassification": "GptlabForSequenceClassification",
}
# Exported code has no pydantic, and no custom operators, which a process can define only once.
STAND_INS = {
    "gpt.config.schema.ModelConfig": "gpt.hub.remote_code.Settings",
    "gpt.model.cpu_attention._forward_operator": "gpt.model.cpu_attention._forward",
    "gpt.model.cpu_attention._backward_operator": "gpt.model.cpu_attention._backward",
    "gpt.model.grouped._products_operator": "gpt.model.grouped._products",
    "gpt.model.grouped._outer_operator": "gpt.model.grouped._outer_products",
}
# Keys that any class can hold, or that do not change what the weights compute.
NEUTRAL_KEYS = {*SHAPE_KEYS, "drop_rate", "init", "zero_init", "qkv_bias", "bias", "rotary_base"}
NEUTRAL_KEYS |= {"n_kv_heads", "residual_precision", "logit_cap_curve"}
# A Choice matches a part only without options. A string matches it with any options.
LAYER_NORMS = (Choice("handrolled_layernorm"), Choice("pytorch_layernorm"))
RMS_NORMS = (Choice("handrolled_rmsnorm"), Choice("pytorch_rmsnorm"))
ROTARY = (Choice("rotary"),)
GELUS = ("gelu", "handrolled_gelu")


@dataclass(frozen=True)
class Architecture:
    config: ModelConfig
    """The config that fits these weights, which may have simpler parts than the original."""
    settings: dict[str, Any]
    weights: Weights
    code: str | None = None


def architectures(model: GPT, code: Code) -> Iterator[Architecture]:
    """The candidates, best first. The caller takes the first that gives our logits.

    A built-in class can fit the config and still be wrong, after an edit to gptlab's own layers.
    The last candidate is for parts that ignore the KV cache or the mask of packed examples.
    """
    config, weights = simplified(model)
    if not mismatches(config, norm_type=LAYER_NORMS, feed_forward=GELUS):
        yield _as_gpt2(*with_all_heads(config, weights))
    qk_norm = (False,) if config.bias else (False, True)  # Qwen3's feed-forward has no bias
    if not mismatches(
        config, norm_type=RMS_NORMS, positions=ROTARY, feed_forward=("swiglu",), qk_norm=qk_norm
    ):
        yield _as_llama(config, weights)
    if is_incremental(model.config):
        yield _as_remote_code(model, code, uses_cache_and_mask=True)
    yield _as_remote_code(model, code, uses_cache_and_mask=False)


@torch.no_grad()
def simplified(model: GPT) -> tuple[ModelConfig, Weights]:
    """The same function, with low-rank factors multiplied out and a one-group norm as LayerNorm."""
    weights = dict(model.state_dict())
    changes = {}
    for key, name, plain in [("embedding", "token_embedding", "table"), ("head", "head", "linear")]:
        part = getattr(model, name)
        if type(part) in (LowRankEmbedding, LowRankHead):
            weights = {k: v for k, v in weights.items() if not k.startswith(f"{name}.")}
            weights[f"{name}.weight"] = part.full_weight()
            changes[key] = Choice(plain)
    norm = model.config.norm_type
    if norm == "group_norm" and norm.options == {"groups": 1} and is_ours("norm", norm):
        changes["norm_type"] = Choice("pytorch_layernorm")
    return model.config.model_copy(update=changes), weights


def with_all_heads(config: ModelConfig, weights: Weights) -> tuple[ModelConfig, Weights]:
    """For a class without grouped queries, each head gets a copy of its keys and values."""
    weights = dict(weights)
    copies = config.n_heads // config.kv_heads
    for name in [name for name in weights if ".attention.kv." in name]:
        shared = weights.pop(name).unflatten(0, (-1, config.head_dim))
        own = shared.repeat_interleave(copies, 0).flatten(0, 1)
        queries = weights.pop(name.replace(".kv.", ".q."))
        weights[name.replace(".kv.", ".qkv.")] = torch.cat([queries, own])
    if copies > 1:
        config = config.model_copy(update={"n_kv_heads": None})
    return config, weights


def mismatches(config: ModelConfig, **allowed: tuple[object, ...]) -> list[str]:
    """The keys whose value is not allowed. A key that is not listed must have its default."""
    # A user's part may have the name of one of ours.
    own = [PART_KEYS[kind] for kind in NETWORK_KINDS if not is_ours(kind, chosen(config, kind))]
    return [
        key
        for key, field in ModelConfig.model_fields.items()
        if key in allowed or key not in NEUTRAL_KEYS
        if not _is_among(getattr(config, key), allowed.get(key, (field.default,)))
        or f"model.{key}" in own
    ]


def _is_among(value: Any, allowed: tuple[object, ...]) -> bool:
    """A `Choice` allows only its own options. Plain text allows that part with any options."""
    matches = [each for each in allowed if each == value]
    return any(not isinstance(each, Choice) or each.options == value.options for each in matches)


def hidden_width(weights: Weights) -> int:
    widths = (t.size(1) for name, t in weights.items() if name.endswith("feed_forward.out.weight"))
    return next(widths, 1)


def _as_gpt2(config: ModelConfig, weights: Weights) -> Architecture:
    settings = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    weights = with_zero_biases(weights, ".attention.", ".feed_forward.")
    sizes = gpt2_settings(config) | {"n_inner": hidden_width(weights)}
    sizes["n_ctx"] = config.context_length  # for llama.cpp's converter
    return Architecture(config, settings | sizes, GPT2.write(weights))


def _usual_sizes(config: ModelConfig) -> dict[str, int]:
    """The sizes, under the names that transformers' caches, PEFT and TRL expect."""
    return {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context_length,
        "hidden_size": config.emb_dim,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
    }


def _as_llama(config: ModelConfig, weights: Weights) -> Architecture:
    family = "Qwen3" if config.qk_norm else "Llama"
    attention_bias = config.bias or config.qkv_bias
    settings = {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        **_usual_sizes(config),
        "intermediate_size": hidden_width(weights),
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rotary_base,
        "attention_bias": attention_bias,
        "mlp_bias": config.bias,
        "tie_word_embeddings": config.tie_weights,
    }
    weights = with_zero_biases(weights, ".attention.") if attention_bias else weights
    return Architecture(config, settings, LLAMA.write(weights))


def _as_remote_code(model: GPT, code: Code, *, uses_cache_and_mask: bool) -> Architecture:
    config = model.config
    module = CODE_FILE.removesuffix(".py")
    settings = {
        "model_type": "gptlab",
        "architectures": ["GptlabForCausalLM"],
        "auto_map": {auto: f"{module}.{name}" for auto, name in AUTO_CLASSES.items()},
        **_usual_sizes(config),
        "is_incremental": uses_cache_and_mask,
    }
    renamed = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    return Architecture(config, settings | config.model_dump(), renamed, _bundle(config, code))


def _bundle(config: ModelConfig, code: Code) -> str:
    """The source of the parts that the model uses, as one file that needs no gptlab."""
    parts = {}
    for kind in NETWORK_KINDS:
        choice = chosen(config, kind)
        if not is_ours(kind, choice) and (kind, choice) not in run_code(code):
            raise UserError(
                f"The run has no copy of the {kind} {choice}, which was defined in Python and "
                "could not be saved. Put it in a file under `imports`, and train again."
            )
        parts[kind, str(choice)] = factory_of(kind, choice)

    users, ours = users_sources(code), package_sources(PACKAGE)
    linker = Linker(lambda module: users(module) or ours(module), STAND_INS)
    for name in AUTO_CLASSES.values():
        linker.link("gpt.hub.remote_code", name)
    lines = link_parts(linker, parts, [*map(module_name, code.files), "gpt.model.norms"])
    return linker.text("A gptlab model. It runs without gptlab.", lines)
