"""The form that a model takes in transformers: a stock class where it is one exactly."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpt.config import ModelConfig
from gpt.config.choice import NETWORK_KINDS, PART_KEYS, Choice, chosen
from gpt.errors import UserError
from gpt.hub.plain_twin import plain_twin, with_all_heads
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
# What a bundle has in place of pydantic's config, and of operators that a process may define once.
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


@dataclass(frozen=True)
class Architecture:
    config: ModelConfig
    """Of the model that these weights make, which may be a plain twin."""
    settings: dict[str, Any]
    weights: Weights
    code: str | None = None


def architectures(model: GPT, code: Code) -> Iterator[Architecture]:
    """The stock class that its config describes, and then its own, for where that class is wrong.

    It is wrong after an edit to our own modules, which only the logits can show. The last form
    is for parts that follow no cache, or no mask of packed examples.
    """
    config, weights = plain_twin(model)
    layer_norms = plain("handrolled_layernorm", "pytorch_layernorm")
    # Plain text stands for a part with any options.
    if not mismatches(config, norm_type=layer_norms, feed_forward=("gelu", "handrolled_gelu")):
        yield _as_gpt2(*with_all_heads(config, weights))
    if not mismatches(
        config,
        norm_type=plain("handrolled_rmsnorm", "pytorch_rmsnorm"),
        positions=plain("rotary"),
        feed_forward=("swiglu",),
        qk_norm=(False,) if config.bias else (False, True),  # Qwen3's feed-forward has no bias
    ):
        yield _as_llama(config, weights)
    if is_incremental(model.config):
        yield _as_remote_code(model, code, uses_cache_and_mask=True)
    yield _as_remote_code(model, code, uses_cache_and_mask=False)


def plain(*names: str) -> tuple[Choice, ...]:
    """Without options."""
    return tuple(map(Choice, names))


def mismatches(config: ModelConfig, **allowed: tuple[object, ...]) -> list[str]:
    """The keys that lack an allowed value. For any other, a future one too, that is its default."""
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
    return next((t.size(1) for name, t in weights.items() if name.endswith("ward.out.weight")), 1)


def _as_gpt2(config: ModelConfig, weights: Weights) -> Architecture:
    settings = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    weights = with_zero_biases(weights, ".attention.", ".feed_forward.")
    sizes = gpt2_settings(config) | {"n_inner": hidden_width(weights)}
    sizes["n_ctx"] = config.context_length  # for llama.cpp's converter
    return Architecture(config, settings | sizes, GPT2.write(weights))


def _usual_sizes(config: ModelConfig) -> dict[str, int]:
    """Under the names by which transformers' caches, PEFT and TRL look for them."""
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
    family, attention_bias = "Qwen3" if config.qk_norm else "Llama", config.bias or config.qkv_bias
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
    config, module = model.config, CODE_FILE.removesuffix(".py")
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
                "could not be written down. Put it in a file under `imports`, and train again."
            )
        parts[kind, str(choice)] = factory_of(kind, choice)

    users, ours = users_sources(code), package_sources(PACKAGE)
    linker = Linker(lambda module: users(module) or ours(module), STAND_INS)
    for name in AUTO_CLASSES.values():
        linker.link("gpt.hub.remote_code", name)
    lines = link_parts(linker, parts, [*map(module_name, code.files), "gpt.model.norms"])
    return linker.text("A gptlab model. It runs without gptlab.", lines)
