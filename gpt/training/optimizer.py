"""From gradients to new weights, with no decision taken on the host."""

import torch
from torch import Tensor

from gpt.config import TrainConfig
from gpt.model.transformer import GPT
from gpt.training.device import Device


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


class Optimizer:
    """Unscale, clip and apply AdamW in one fused pass, or skip a gradient that is not finite."""

    def __init__(self, model: GPT, config: TrainConfig, device: Device) -> None:
        self.config = config
        self.device = device
        self.parameters = dict(model.named_parameters())
        self.scaler = LossScaler(device)
        self.adamw = torch.optim.AdamW(
            self.parameters.values(),
            betas=(config.adam_beta1, config.adam_beta2),
            weight_decay=config.weight_decay,
            fused=True,
        )
        # Made now and not at the first step, so that resuming is only a copy into place.
        for tensor in self.parameters.values():
            self.adamw.state[tensor] = {
                "step": tensor.new_zeros(()),
                "exp_avg": torch.zeros_like(tensor),
                "exp_avg_sq": torch.zeros_like(tensor),
            }

    def state(self) -> dict[str, Tensor]:
        """The live tensors, by the names that they have in a checkpoint."""
        moments = {
            f"{name}.{key}": value
            for name, tensor in self.parameters.items()
            for key, value in self.adamw.state[tensor].items()
        }
        return moments | {"scaler.scale": self.scaler.scale, "scaler.quiet": self.scaler.quiet}

    @torch.no_grad()
    def step(self, lr_factor: float) -> Tensor:
        """Use up the gradients, and return their norm before clipping."""
        gradients = [tensor.grad for tensor in self.parameters.values() if tensor.grad is not None]
        divisor = self.scaler.current()
        norm = torch.nn.utils.get_total_norm(gradients) / divisor
        if self.config.clipping_max_norm is not None:
            divisor *= ((norm + 1e-6) / self.config.clipping_max_norm).clamp(min=1)
        overflowed = ~norm.isfinite()

        for group in self.adamw.param_groups:
            group["lr"] = self.config.learning_rate * lr_factor
        if self.device.optimizer_guards_itself:
            # The two attributes through which GradScaler talks to a fused optimizer.
            vars(self.adamw).update(grad_scale=divisor, found_inf=overflowed.float())
            self.adamw.step()
        elif not overflowed:
            torch._foreach_div_(gradients, divisor)
            self.adamw.step()
        self.scaler.update(overflowed)
        self.adamw.zero_grad()
        return norm
