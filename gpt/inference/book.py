"""Models in the layout of "Build a Large Language Model (from Scratch)", and Giles Thomas's runs.

His have model.json at the top, checkpoints/<time>-<name>/model.safetensors, and the links `best`
and `latest`.
"""

import itertools
import json
import re
from pathlib import Path
from typing import Any

import torch

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.inference.rivals import find_doubt
from gpt.model.build import empty_model
from gpt.model.layouts import BOOK, SHAPE_KEYS, Weights
from gpt.model.weights import first_mismatch

CONFIG_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"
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
OTHER_NORMS_HINT = (
    'Other values of norm_type are "shifted_rmsnorm" and, for N groups of each token\'s own '
    'channels, {"name": "group_norm", "groups": N}.'
)
OWN_CODE_HINT = "For an architecture that gptlab lacks, use the code that trained the model."
# Words in the names of settings that may change what a model computes, and not its tensors.
FUNCTION_WORDS = re.compile(
    r"norm|groups?|activation|\b(act|eps|epsilon|scale|window|rope|rotary|alibi|softcap|cap)\b"
    r"|parallel (block|residual)"
)
TRAINING_WORDS = re.compile(r"\b(grad|clip|adam|optim|loss|init|lr\b|wandb)")
EXPERT = re.compile(r"(.*\.ff)\.experts\.(\d+)\.(layers\..*)")


def latest_checkpoint(run: Path) -> Path | None:
    """Of a run of his. The names start with the time, and a copy may have dropped the links."""
    if not (run / CONFIG_FILE).is_file() or (run / WEIGHTS_FILE).exists():
        return None
    found = {path.parent.name: path.parent for path in run.glob(f"checkpoints/*/{WEIGHTS_FILE}")}
    if (link := run / "checkpoints/latest").is_symlink() and "latest" not in found:
        raise UserError(f"{link} leads to no {WEIGHTS_FILE}. Name a checkpoint's folder instead.")
    # With each number padded, iteration 10 comes after iteration 9.
    names = sorted(
        found.keys() - {"best"}, key=lambda n: re.sub(r"\d+", lambda m: m[0].zfill(20), n)
    )
    return found.get("latest") or found.get(names[-1] if names else "best")


def config_of_checkpoint(folder: Path) -> Path | None:
    parents = (folder.absolute().parent, folder.resolve().parent)
    paths = (parent.parent / CONFIG_FILE for parent in parents if parent.name == "checkpoints")
    return next((path for path in paths if path.is_file()), None)


def is_book(weights: Weights) -> bool:
    return any("trf_blocks." in key for key in weights)


def read_book(settings: dict[str, Any], weights: Weights) -> tuple[ModelConfig, Weights]:
    """What the tensors show counts over what the settings say. The head is still untied."""
    weights = {re.sub(r"^(model\.)+", "", key): tensor for key, tensor in weights.items()}
    kinds = tuple(sorted(key.partition(".")[2] for key in weights if key.startswith("final_norm.")))
    weights = {
        key.replace(".scale", ".weight").replace(".shift", ".bias"): tensor
        for key, tensor in weights.items()
        if not key.endswith(".att.mask")
    }
    stated = {key: value for key, value in settings.items() if key in SHAPE_KEYS}
    if "n_heads" not in stated:  # the one size that the weights' shapes would not betray
        raise UserError("The model's JSON file lacks n_heads. Add the number it was trained with.")
    _refuse_other_functions(settings)
    assumed_norm = NORMS.get(kinds, "handrolled_layernorm")
    stated_norm = _stated_norm(settings.get("norm_type"), assumed_norm)
    evident: dict[str, Any] = {
        "norm_type": stated_norm or assumed_norm,
        "qkv_bias": "trf_blocks.0.att.W_query.bias" in weights,
        "tie_weights": False,
    }
    for kind, factor in (("embedding", "tok_emb.1.weight"), ("head", "out_head.1.weight")):
        if factor in weights:
            evident[kind] = {"name": "low_rank", "rank": weights[factor].size(-1)}
    if (router := weights.get("trf_blocks.0.ff.router.weight")) is not None:
        evident["feed_forward"] = {
            "name": "mixture",
            "experts": len(router),
            "active": _active(settings),
        }
    if (scale := settings.get("attention_scale")) is not None:
        if not isinstance(scale, int | float):
            raise UserError("The model's JSON file should have a number as its attention_scale.")
        evident["attention"] = {"name": "softmax", "scale": scale}
    config = ModelConfig.model_validate(stated | evident)
    weights = BOOK.read(_with_stacked_experts(weights), config)
    _check_assumptions(config, weights, settings | {"norm_type": stated_norm})
    return config, weights


def _refuse_other_functions(settings: dict[str, Any]) -> None:
    """Settings that we would not follow, and that leave no trace in the tensors."""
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
    return value in (0, 1) if "group" in words else str(value).lower() in ("pre", "layernorm")


def _stated_norm(value: Any, assumed: str) -> Any:
    """None if the settings name no norm that has the parameters of the `assumed` one."""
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


def _check_assumptions(config: ModelConfig, weights: Weights, settings: dict[str, Any]) -> None:
    """What the settings leave out is taken to be as in the book, unless that is in doubt."""
    assumed = {
        "norm_type": str(config.norm_type),
        "norm_eps": config.norm_eps,
        "norm_placement": "pre",
        "activation": "gelu",
        "attention_scale": config.head_dim**-0.5,
    }
    unstated = [key for key in assumed if settings.get(key) is None]
    weights = {name: tensor.float() for name, tensor in weights.items()}
    if (config.embedding, config.head) == ("table", "linear"):  # a tied matrix is saved once
        for name, twin in itertools.permutations(["token_embedding.weight", "head.weight"]):
            if twin in weights:
                weights.setdefault(name, weights[twin])
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if not unstated or first_mismatch(shapes, empty_model(config).state_dict()):
        return  # a misfit is refused when the model is put together
    if doubt := find_doubt(config, weights, unstated):
        statement = json.dumps({key: assumed[key] for key in doubt.keys})[1:-1]
        hints = [OTHER_NORMS_HINT, OWN_CODE_HINT] if "norm_type" in doubt.keys else [OWN_CODE_HINT]
        raise UserError(
            f"The model's JSON file does not settle its {', '.join(doubt.keys)}, and "
            f"{doubt.reason}. Add what it was trained with. As in the book, that is {statement}. "
            + " ".join(hints)
        )


def _active(settings: dict[str, Any]) -> int:
    section = settings.get("moe")
    active = section.get("num_active_experts") if isinstance(section, dict) else None
    if not isinstance(active := settings.get("moe.num_active_experts", active), int):
        raise UserError(
            "The model is a mixture of experts, and its JSON file lacks moe.num_active_experts. "
            "Add the number it was trained with."
        )
    return active


def _with_stacked_experts(weights: Weights) -> Weights:
    stacks: dict[str, dict[int, torch.Tensor]] = {}
    rest = {}
    for key, tensor in weights.items():
        if expert := EXPERT.fullmatch(key):
            stacks.setdefault(f"{expert[1]}.{expert[3]}", {})[int(expert[2])] = tensor
        else:
            rest[key] = tensor
    return rest | {key: torch.cat([s[n] for n in sorted(s)]) for key, s in stacks.items()}
