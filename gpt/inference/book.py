"""Models in the layout of "Build a Large Language Model (from Scratch)", and Giles Thomas's runs.

His run folders have model.json at the top, checkpoints/<time>-<name>/model.safetensors, and the
links checkpoints/best and checkpoints/latest.
"""

import re
from pathlib import Path
from typing import Any

import torch

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.inference.book_check import OTHER_NORMS_HINT, OWN_CODE_HINT, check_unstated_settings
from gpt.model.layouts import BOOK, SHAPE_KEYS, Weights

CONFIG_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
# The norm that we assume, by the names of its parameters.
NORMS = {
    ("scale", "shift"): "handrolled_layernorm",
    ("bias", "weight"): "pytorch_layernorm",
    ("scale",): "handrolled_rmsnorm",
    ("weight",): "pytorch_rmsnorm",
    (): "no_norm",
}
NORM_SPELLINGS = {
    "layernorm": r"layer|\bln\b",
    "rmsnorm": "rms",
    "no_norm": "no.?norm|none|identity",
}
# Words in the names of settings that may change what a model computes, and not its tensors.
FUNCTION_WORDS = re.compile(
    r"norm|groups?|activation|\b(act|eps|epsilon|scale|window|rope|rotary|alibi|softcap|cap)\b"
    r"|parallel (block|residual)"
)
TRAINING_WORDS = re.compile(r"\b(grad|clip|adam|optim|loss|init|lr\b|wandb)")
EXPERT = re.compile(r"(.*\.ff)\.experts\.(\d+)\.(layers\..*)")


def latest_checkpoint(run: Path) -> Path | None:
    """None unless this is one of his run folders. A copy of one may have lost the links."""
    if not (run / CONFIG_FILE).is_file() or (run / WEIGHTS_FILE).exists():
        return None
    latest = run / "checkpoints/latest"
    folders = [path.parent for path in run.glob(f"checkpoints/*/{WEIGHTS_FILE}")]
    if latest in folders:
        return latest
    if latest.is_symlink():
        raise UserError(f"{latest} leads to no {WEIGHTS_FILE}. Name a checkpoint's folder instead.")

    def order(folder: Path) -> tuple[bool, str]:
        """Names start with the time. Padding the numbers puts iteration 10 after iteration 9."""
        return folder.name != "best", re.sub(r"\d+", lambda n: n[0].zfill(20), folder.name)

    return max(folders, key=order, default=None)


def config_of_checkpoint(folder: Path) -> Path | None:
    for parent in (folder.absolute().parent, folder.resolve().parent):
        path = parent.parent / CONFIG_FILE
        if parent.name == "checkpoints" and path.is_file():
            return path
    return None


def is_book(weights: Weights) -> bool:
    return any("trf_blocks." in key for key in weights)


def read_book(settings: dict[str, Any], weights: Weights) -> tuple[ModelConfig, Weights]:
    """Where the tensors and the settings disagree, the tensors count."""
    if "n_heads" not in settings:  # the one size that the weights' shapes do not show
        raise UserError("The model's JSON file lacks n_heads. Add the number it was trained with.")
    _refuse_other_functions(settings)
    weights = {re.sub(r"^(model\.)+", "", key): tensor for key, tensor in weights.items()}
    norm_parameters = [key.partition(".")[2] for key in weights if key.startswith("final_norm.")]
    assumed_norm = NORMS.get(tuple(sorted(norm_parameters)), "handrolled_layernorm")
    stated_norm = _stated_norm(settings.get("norm_type"), assumed_norm)

    values = {key: value for key, value in settings.items() if key in SHAPE_KEYS}
    values["norm_type"] = stated_norm or assumed_norm
    values["qkv_bias"] = "trf_blocks.0.att.W_query.bias" in weights
    values["tie_weights"] = False
    for kind, factor in (("embedding", "tok_emb.1.weight"), ("head", "out_head.1.weight")):
        if factor in weights:
            values[kind] = {"name": "low_rank", "rank": weights[factor].size(-1)}
    router = weights.get("trf_blocks.0.ff.router.weight")
    if router is not None:
        active = _active_experts(settings)
        values["feed_forward"] = {"name": "mixture", "experts": len(router), "active": active}
    scale = settings.get("attention_scale")
    if scale is not None:
        if not isinstance(scale, int | float):
            raise UserError("The model's JSON file should have a number as its attention_scale.")
        values["attention"] = {"name": "softmax", "scale": scale}
    config = ModelConfig.model_validate(values)

    weights = {
        key.replace(".scale", ".weight").replace(".shift", ".bias"): tensor
        for key, tensor in weights.items()
        if not key.endswith(".att.mask")
    }
    weights = BOOK.read(_with_stacked_experts(weights), config)
    is_full_rank = (config.embedding, config.head) == ("table", "linear")
    has_both = {"token_embedding.weight", "head.weight"} <= weights.keys()
    if is_full_rank and (not has_both or settings.get("tie_weights") is True):
        config, weights = tie_if_equal(config, weights)
    check_unstated_settings(config, weights, settings | {"norm_type": stated_norm})
    return config, weights


def tie_if_equal(config: ModelConfig, weights: Weights) -> tuple[ModelConfig, Weights]:
    """A tied matrix may have been saved as the embedding, as the head, or as both."""
    if "head.weight" in weights:
        embedding = weights.setdefault("token_embedding.weight", weights["head.weight"])
        if not torch.equal(embedding, weights["head.weight"]):
            return config, weights
        del weights["head.weight"]
    return config.model_copy(update={"tie_weights": True}), weights


def _refuse_other_functions(settings: dict[str, Any]) -> None:
    """Refuse settings that change the model's outputs, and that gptlab would otherwise ignore."""
    for key, value in settings.items():
        words = re.sub(r"[\W_]", " ", key.lower())
        if key in ("norm_type", "norm_eps", "attention_scale") or value is None:
            continue
        if TRAINING_WORDS.search(words) or _is_as_in_the_book(words, value):
            continue
        if FUNCTION_WORDS.search(words) or "group" in str(value).lower():
            raise UserError(
                f"The model's JSON file has {key}: {value}, which gptlab cannot follow in this "
                "layout. It reads GELU models with each norm before its branch, and the keys "
                "norm_type, norm_eps and attention_scale. Restate it with those, remove it if it "
                "changes no output, or use the code that trained the model."
            )


def _is_as_in_the_book(words: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value == bool(re.search(r"norm first|pre ?norm|scale att|final norm", words))
    if "act" in words:
        return "gelu" in str(value).lower()
    if "eps" in words:
        return value == 1e-5
    if "group" in words:
        return value in (0, 1)
    return str(value).lower() in ("pre", "layernorm")


def _stated_norm(value: Any, assumed: str) -> Any:
    """None if `value` is missing, or names a norm with other parameters than the weights have."""
    if value is None:
        return None
    options = value if isinstance(value, dict) else {"name": value}
    name = str(options.get("name")).lower()
    if name == "group_norm" and isinstance(options.get("groups"), int):
        return {"name": name, "groups": options["groups"]}
    if name == "shifted_rmsnorm":
        return name
    named = [norm for norm, spelling in NORM_SPELLINGS.items() if re.search(spelling, name)]
    if not named or "group" in name:
        raise UserError(
            f"The model's JSON file has norm_type: {value}, which does not say enough. As in the "
            f'book, it would be "{assumed}". {OTHER_NORMS_HINT} {OWN_CODE_HINT}'
        )
    return assumed if assumed.endswith(named[0]) else None


def _active_experts(settings: dict[str, Any]) -> int:
    section = settings.get("moe")
    active = section.get("num_active_experts") if isinstance(section, dict) else None
    active = settings.get("moe.num_active_experts", active)
    if not isinstance(active, int):
        raise UserError(
            "The model is a mixture of experts, and its JSON file lacks moe.num_active_experts. "
            "Add the number it was trained with."
        )
    return active


def _with_stacked_experts(weights: Weights) -> Weights:
    stacks: dict[str, dict[int, torch.Tensor]] = {}
    rest = {}
    for key, tensor in weights.items():
        expert = EXPERT.fullmatch(key)
        if expert:
            stacks.setdefault(f"{expert[1]}.{expert[3]}", {})[int(expert[2])] = tensor
        else:
            rest[key] = tensor
    return rest | {key: torch.cat([s[n] for n in sorted(s)]) for key, s in stacks.items()}
