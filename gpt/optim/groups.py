"""Sort a model's parameters into an optimizer's groups."""

from collections import defaultdict
from typing import Any

import torch

from gpt.config import TrainConfig
from gpt.model.roles import Role, roles
from gpt.model.transformer import GPT

Group = dict[str, Any]

# What gptlab puts in a group, and so has no need to save.
GROUP_KEYS = ("params", "lr", "lr_factor", "weight_decay", "matrices")


def parameter_groups(model: GPT, config: TrainConfig) -> list[Group]:
    """One for each rate and decay. `matrices` counts the blocks' matrices in each parameter."""
    own_rates: dict[str | None, float | None] = {
        "embedding": config.embedding_learning_rate,
        "positions": config.embedding_learning_rate,
        "head": config.head_learning_rate,
    }
    groups: dict[tuple[float, float], Group] = {}
    for role in roles(model):
        if role.parameter.requires_grad:
            own_rate = own_rates.get(role.kind) if role.parameter.ndim > 1 else None
            rate = config.learning_rate if own_rate is None else own_rate
            decay = config.weight_decay if role.is_matrix or config.weight_decay_on == "all" else 0
            empty = {"params": [], "matrices": [], "lr": rate, "weight_decay": float(decay)}
            group = groups.setdefault((rate, decay), empty)
            group["params"].append(role.parameter)
            group["matrices"].append(count_matrices(role))
    return list(groups.values())


def name_rates(model: GPT, groups: list[Group]) -> dict[str, float]:
    """The peak rates of an optimizer's groups, by what each of them moves."""
    rate_of = {id(tensor): float(group["lr"]) for group in groups for tensor in group["params"]}
    moved: dict[float, dict[str, None]] = defaultdict(dict)
    for role in roles(model):
        if id(role.parameter) in rate_of:
            moved[rate_of[id(role.parameter)]][_plain_name(role)] = None
    named: dict[str, float] = {}
    for rate, names in moved.items():
        name = ", ".join(names)
        while name in named:
            name = f"other {name}"
        named[name] = rate
    return named


def _plain_name(role: Role) -> str:
    if role.parameter.ndim < 2:
        return "gains and biases"
    return "embeddings" if role.is_embedding else "head" if role.kind == "head" else "matrices"


def count_matrices(role: Role) -> int:
    """A parameter of three dimensions may be a stack, or a kernel. Only its part can tell."""
    tensor = role.parameter
    if not role.name.startswith("blocks.") or not role.is_matrix or tensor.dtype != torch.float32:
        return 0
    return role.stacked or int(tensor.ndim == 2)
