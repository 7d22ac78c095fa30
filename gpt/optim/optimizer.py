"""From gradients to new weights: clipping, the learning rate, and the update itself."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gpt.config import TrainConfig
from gpt.errors import UserError
from gpt.model.passes import keeping_weights
from gpt.model.registry import instantiate
from gpt.model.seeding import seeded
from gpt.model.transformer import GPT
from gpt.optim import adamw, muon  # noqa: F401 (they register)
from gpt.optim.groups import name_rates, parameter_groups
from gpt.optim.state import State, read_state, write_state

if TYPE_CHECKING:
    from gpt.training.devices.device import Device
    from gpt.training.devices.world import World


class LossScaler:
    """Keeps fp16 gradients in range: halves on an overflow, and doubles after a quiet stretch."""

    QUIET_STEPS = 2000

    def __init__(self, device: "Device") -> None:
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


class OptimizerWrapper:
    """Unscale, clip and update, or skip a gradient that is not finite.

    The update is that of `inner`, the optimizer that the config names. One that can skip a step
    on the device, as ours and torch's fused ones can, never makes the host wait.
    """

    def __init__(self, model: GPT, config: TrainConfig, world: "World") -> None:
        self.model = model
        self.config = config
        self.scaler = LossScaler(world.device)
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
        default_kwargs = {"lr": config.learning_rate, "weight_decay": config.weight_decay}
        groups = parameter_groups(model, config)
        with seeded(config.seed, "optimizer", device=world.device.target):
            self.inner: Any = instantiate(
                "optimizer", config.optimizer, groups, config=config, world=world, **default_kwargs
            )
        arguments = inspect.signature(self.inner.step).parameters.values()
        if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in arguments):
            raise UserError(
                f"train.optimizer {config.optimizer} needs a closure, but a step computes its "
                "gradient only once. Choose one whose `step` needs no argument."
            )
        # Schedule-free and averaging optimizers hold other weights for evaluation.
        self.has_eval_weights = hasattr(self.inner, "train") and hasattr(self.inner, "eval")
        if self.has_eval_weights:
            self.inner.train()
        # The plain values that its constructor has set. See `read_state`.
        self.constants = read_state(self.inner, self.parameters).constants
        self.peak_rates = [group["lr"] for group in self.inner.param_groups]
        self.named_rates = name_rates(model, self.inner.param_groups)
        can_skip = getattr(self.inner, "_step_supports_amp_scaling", False)
        self.skips_on_device = can_skip and world.device.optimizer_guards_itself

    def state(self) -> State:
        state = read_state(self.inner, self.parameters, self.constants)
        state.tensors |= {"scaler.scale": self.scaler.scale, "scaler.quiet": self.scaler.quiet}
        return state

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Put in the weights that are to be measured and saved. Every rank has to call it."""
        if not self.has_eval_weights:
            yield
            return
        with keeping_weights(self.model):  # eval() and train() may round, so keep exact copies
            with torch.no_grad():
                self.inner.eval()
            yield
            with torch.no_grad():
                self.inner.train()

    def load_state(self, state: State) -> None:
        """`state` is from `State.to_receive`, and has been filled."""
        write_state(self.inner, self.parameters, state)

    @torch.no_grad()
    def step(self, lr_factor: float) -> Tensor:
        """Clip the gradients, update, and clear them. Returns their norm before clipping."""
        gradients = []
        for tensor in self.trained:
            if tensor.grad is None:  # zeros, as it gets under DDP
                tensor.grad = torch.zeros_like(tensor)
            gradients.append(tensor.grad)

        # Unscaling and clipping are one division, which a fused optimizer does as it reads.
        divisor = self.scaler.current()
        norm = torch.nn.utils.get_total_norm(gradients).float() / divisor
        if self.config.clipping_max_norm is not None:
            divisor *= ((norm + 1e-6) / self.config.clipping_max_norm).clamp(min=1)
        overflowed = ~norm.isfinite()

        for group, peak in zip(self.inner.param_groups, self.peak_rates):
            group.update(lr=peak * lr_factor, lr_factor=lr_factor)
        if self.skips_on_device:
            self.inner.grad_scale = divisor
            self.inner.found_inf = overflowed.float()
            self.inner.step()
        elif not overflowed:
            torch._foreach_div_(gradients, divisor)
            self.inner.step()
        self.scaler.update(overflowed)
        for tensor in self.trained:
            tensor.grad = None
        return norm
