"""Sort a model's parameters into an optimizer's groups."""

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
            group["matrices"].append(_count_matrices(role))
    return list(groups.values())


def _count_matrices(role: Role) -> int:
    """A parameter of three dimensions may be a stack, or a kernel. Only its part can tell."""
    tensor = role.parameter
    if not role.name.startswith("blocks.") or not role.is_matrix or tensor.dtype != torch.float32:
        return 0
    return role.stacked or int(tensor.ndim == 2)
