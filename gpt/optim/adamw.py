"""AdamW."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from gpt.config import TrainConfig
from gpt.config.values import Positive
from gpt.model.registry import register
from gpt.optim.groups import Group


@register("optimizer", "adamw")
class AdamW:
    """Fused, with the interface of a torch.optim.Optimizer.

    It does not derive from that class, whose constructor takes two seconds to load torch's
    compiler. The state is made now and not at the first step, so resuming copies it into place.
    """

    # torch's sign that `step` divides by `grad_scale`, and does nothing if `found_inf`.
    _step_supports_amp_scaling = True
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: list[Group], config: TrainConfig, eps: Positive = 1e-8) -> None:
        self.param_groups, self.config, self.eps = groups, config, eps
        self.state: dict[Tensor, dict[str, Any]] = {
            weight: {
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
                "step": weight.new_zeros((), dtype=torch.float32),
            }
            for group in groups
            for weight in group["params"]
        }

    def step(self) -> None:
        for group in self.param_groups:
            self.step_group(group)

    def step_group(self, group: Group) -> None:
        states = [self.state[weight] for weight in group["params"]]
        adamw(
            group["params"],
            [weight.grad for weight in group["params"]],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            lr=group["lr"],
            beta1=self.config.adam_beta1,
            beta2=self.config.adam_beta2,
            weight_decay=group["weight_decay"],
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            fused=True,
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
        )
