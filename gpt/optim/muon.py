"""Muon: momentum, with each matrix's update replaced by a nearly orthogonal one.

The arithmetic is that of torch.optim.Muon. That class takes one matrix at a time in bf16, repeats
the work on every rank, and cannot skip a step without asking the host.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, cast

import torch
from pydantic import Field
from torch import Tensor

from gpt.config import TrainConfig
from gpt.config.values import Count, NotNegative, Positive
from gpt.model.registry import register
from gpt.optim.adamw import AdamW
from gpt.optim.groups import Group

if TYPE_CHECKING:
    from gpt.training.devices.world import World

COEFFICIENTS, STEPS = (3.4445, -4.775, 2.0315), 5


def orthogonalise(
    matrices: Tensor,
    dtype: torch.dtype,
    steps: int = STEPS,
    coefficients: Sequence[float] = COEFFICIENTS,
) -> Tensor:
    """Newton-Schulz steps that push the singular values of (N, rows <= columns) towards 1."""
    a, b, c = coefficients
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Stack:
    """Parameters whose matrices have one shape, so that a kernel can work on all at once."""

    def __init__(self, parameters: list[Tensor], shape: tuple[int, int]) -> None:
        self.parameters, self.shape = parameters, shape
        self.momentum = torch.zeros_like(self.join(parameters))  # (N, rows, columns)
        self.gain = max(1, shape[0] / shape[1]) ** 0.5

    def join(self, tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([t.detach().flatten(0, -2) for t in tensors]).view(-1, *self.shape)

    def split(self, joined: Tensor) -> list[Tensor]:
        """A view for each parameter."""
        pieces = joined.flatten().split([tensor.numel() for tensor in self.parameters])
        return [piece.view_as(tensor) for piece, tensor in zip(pieces, self.parameters)]


@register("optimizer", "muon")
class Muon(AdamW):
    """Muon for the blocks' matrices, and AdamW for the rest.

    Every rank keeps all the momentum, so a checkpoint does not depend on their number.
    """

    def __init__(
        self,
        groups: list[Group],
        config: TrainConfig,
        world: "World",
        eps: Positive = 1e-8,
        decay: NotNegative | None = None,
        steps: Annotated[Count, Field(le=100)] = STEPS,
        coefficients: tuple[float, float, float] = COEFFICIENTS,
    ) -> None:
        """`eps` is AdamW's. `decay` is the matrices' own, in place of `train.weight_decay`."""
        by_shape: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for group in groups:
            counted = list(zip(group["params"], group.pop("matrices")))
            group["params"] = [tensor for tensor, count in counted if not count]
            for tensor, count in counted:
                if count:
                    by_shape[tensor.shape[:-1].numel() // count, tensor.size(-1)].append(tensor)
        super().__init__([group for group in groups if group["params"]], config, eps)

        self.world, self.steps, self.coefficients = world, steps, coefficients
        self.decay = config.weight_decay if decay is None else decay
        self.stacks = [Stack(members, shape) for shape, members in by_shape.items()]
        matrices = [tensor for stack in self.stacks for tensor in stack.parameters]
        if matrices:
            self.param_groups.append({"params": matrices, "lr": config.muon_learning_rate})
        for stack in self.stacks:
            for tensor, momentum in zip(stack.parameters, stack.split(stack.momentum)):
                self.state[tensor] = {"momentum": momentum}
        self.dtype = torch.bfloat16 if world.device.precision == "bf16" else torch.float32

    def step_group(self, group: Group) -> None:
        if self.stacks and group is self.param_groups[-1]:
            self._step_matrices(group["params"], group["lr_factor"])
        else:
            super().step_group(group)

    def _step_matrices(self, weights: list[Tensor], lr_factor: float) -> None:
        # A skipped step has a rate of zero, and a gradient of zero that momentum gives no weight.
        active = weights[0].new_ones(()) if self.found_inf is None else 1 - self.found_inf
        rate = active * self.config.muon_learning_rate * lr_factor
        keep, take = 1 - rate * self.decay, active * (1 - self.config.muon_momentum)
        divisor = (1 if self.grad_scale is None else self.grad_scale) / active

        updates: list[Tensor] = []
        by_wide_shape: dict[torch.Size, list[tuple[Tensor, float]]] = defaultdict(list)
        for stack in self.stacks:
            update = stack.join(cast(Tensor, weight.grad) for weight in stack.parameters)
            stack.momentum.lerp_(update.div_(divisor).nan_to_num_(0, 0, 0), take)
            update.lerp_(stack.momentum, self.config.muon_momentum)  # Nesterov's look ahead
            wide = update.mT if stack.gain > 1 else update
            by_wide_shape[wide.shape[1:]].append((wide, stack.gain))
            updates += stack.split(update)

        for group in by_wide_shape.values():
            directions = self._orthogonalise_together([m for wide, _ in group for m in wide])
            for wide, gain in group:
                # A factor with a dimension makes this an fp32 multiplication.
                torch.mul(directions[: len(wide)], rate[None] * gain, out=wide)
                directions = directions[len(wide) :]

        torch._foreach_mul_(weights, keep)
        torch._foreach_sub_(weights, updates)

    def _orthogonalise_together(self, updates: list[Tensor]) -> Tensor:
        """Each rank does its shard. The last shards are padded to the same size."""
        shard = -(-len(updates) // self.world.size)
        mine = updates[self.world.rank * shard :][:shard]
        padded = torch.stack(mine + updates[:1] * (shard - len(mine)))
        return self.world.concatenate(
            orthogonalise(padded, self.dtype, self.steps, self.coefficients)
        )
