"""From gradients to new weights, with no decision taken on the host."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from gpt.config import TrainConfig
from gpt.model.feed_forward import FEED_FORWARDS
from gpt.model.transformer import GPT
from gpt.training.devices.device import Device
from gpt.training.devices.world import World
from gpt.training.optim.muon import Muon


class LossScaler:
    """Keeps fp16 gradients in range: halves on an overflow, and doubles after a quiet stretch."""

    QUIET_STEPS = 2000

    def __init__(self, device: Device) -> None:
        self.enabled = device.precision == "fp16"
        self.scale = torch.tensor(2.0**16, device=device.target)
        self.quiet = torch.zeros((), device=device.target)

    def current(self) -> Tensor:
        return self.scale.clone() if self.enabled else torch.ones_like(self.scale)

    def update(self, overflowed: Tensor) -> None:
        if self.enabled:
            quiet = torch.where(overflowed, 0, self.quiet + 1)
            grow = quiet >= self.QUIET_STEPS
            self.scale.mul_(torch.where(overflowed, 0.5, 1.0 + grow))
            self.quiet.copy_(quiet * ~grow)


class AdamW:
    """Fused AdamW for parameters that share a rate and a decay.

    The state is made now and not at the first step, so that resuming is only a copy into place.
    """

    def __init__(
        self,
        parameters: dict[str, Tensor],
        rate: float,
        decay: float,
        config: TrainConfig,
        device: Device,
    ) -> None:
        self.parameters, self.rate, self.decay = parameters, rate, decay
        self.config, self.device = config, device
        self.state = {
            "exp_avg": [torch.zeros_like(tensor) for tensor in parameters.values()],
            "exp_avg_sq": [torch.zeros_like(tensor) for tensor in parameters.values()],
            "step": [tensor.new_zeros(()) for tensor in parameters.values()],
        }

    def step(self, lr_factor: float, divisor: Tensor, overflowed: Tensor) -> None:
        weights = list(self.parameters.values())
        gradients = gradients_of(weights)
        guards: dict[str, Any] = {"grad_scale": divisor, "found_inf": overflowed.float()}
        if not self.device.optimizer_guards_itself:
            if overflowed:
                return
            gradients, guards = [gradient / divisor for gradient in gradients], {}
        adamw(
            weights,
            gradients,
            self.state["exp_avg"],
            self.state["exp_avg_sq"],
            [],
            self.state["step"],
            lr=self.rate * lr_factor,
            beta1=self.config.adam_beta1,
            beta2=self.config.adam_beta2,
            weight_decay=self.decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
            **guards,
        )


def gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    return [cast(Tensor, tensor.grad) for tensor in weights]


def _groups(model: GPT, config: TrainConfig, world: World) -> list[AdamW | Muon]:
    """Sort the parameters by how they are updated."""
    for_muon: dict[str, Tensor] = {}
    for_adamw: dict[tuple[float, float], dict[str, Tensor]] = defaultdict(dict)
    own_rates = {
        "token_embedding.weight": config.embedding_learning_rate,
        "position_embedding.weight": config.embedding_learning_rate,
        "head.weight": config.head_learning_rate,
    }
    for name, tensor in model.named_parameters():
        is_matrix = tensor.ndim == 2 and "embedding" not in name
        if config.optimizer == "muon" and is_matrix and name.startswith("blocks."):
            for_muon[name] = tensor
            continue
        rate = own_rates.get(name)
        decay = config.weight_decay if is_matrix or config.weight_decay_on == "all" else 0.0
        for_adamw[config.learning_rate if rate is None else rate, decay][name] = tensor

    groups: list[AdamW | Muon] = [
        AdamW(members, *key, config, world.device) for key, members in for_adamw.items()
    ]
    if for_muon:
        stacks = {"qkv": 3, "up": FEED_FORWARDS[model.config.feed_forward].inputs, "out": 1}
        parts = {name: stacks[name.split(".")[-2]] for name in for_muon}
        groups.append(Muon(for_muon, parts, config, world))
    return groups


class Optimizer:
    """Unscale, clip and update in one pass, or skip a gradient that is not finite."""

    def __init__(self, model: GPT, config: TrainConfig, world: World) -> None:
        self.config = config
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.scaler = LossScaler(world.device)
        self.groups = _groups(model, config, world)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by the names that they have in a checkpoint."""
        moments = {
            f"{name}.{key}": tensor
            for group in self.groups
            for key, tensors in group.state.items()
            for name, tensor in zip(group.parameters, tensors)
        }
        return moments | {"scaler.scale": self.scaler.scale, "scaler.quiet": self.scaler.quiet}

    @torch.no_grad()
    def step(self, lr_factor: float) -> Tensor:
        """Use up the gradients, and return their norm before clipping."""
        divisor = self.scaler.current()
        norm = torch.nn.utils.get_total_norm(gradients_of(self.parameters.values())) / divisor
        if self.config.clipping_max_norm is not None:
            divisor *= ((norm + 1e-6) / self.config.clipping_max_norm).clamp(min=1)
        overflowed = ~norm.isfinite()

        for group in self.groups:
            group.step(lr_factor, divisor, overflowed)
        self.scaler.update(overflowed)
        for tensor in self.parameters.values():
            tensor.grad = None
        return norm
