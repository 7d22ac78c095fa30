"""Models in the layout of "Build a Large Language Model (from Scratch)", and Giles Thomas's runs.

His have model.json at the top, checkpoints/<time>-<name>/model.safetensors, and the links `best`
and `latest`.
"""

import re
from pathlib import Path
from typing import Any

import torch

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.layouts import BOOK, SHAPE_KEYS, Weights

CONFIG_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"
# The norms, known by their parameters.
NORMS = {
    ("scale", "shift"): "handrolled_layernorm",
    ("bias", "weight"): "pytorch_layernorm",
    ("scale",): "handrolled_rmsnorm",
    ("weight",): "pytorch_rmsnorm",
    (): "no_norm",
}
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
    evident: dict[str, Any] = {
        "norm_type": NORMS.get(kinds, "handrolled_layernorm"),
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
    config = ModelConfig.model_validate(stated | evident)
    return config, BOOK.read(_with_stacked_experts(weights), config)


def _refuse_other_functions(settings: dict[str, Any]) -> None:
    """Another activation, or groups in a norm, leave no trace in the tensors."""
    for key, value in settings.items():
        has_groups = "group" in f"{key} {value}".lower() and value not in (None, False, 1)
        if has_groups or (
            key.lower().startswith("activation") and "gelu" not in str(value).lower()
        ):
            raise UserError(
                f"The model's JSON file has {key}: {value}. In this layout gptlab reads only GELU "
                "and norms without groups, so use the code that trained the model."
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
