"""Muon: momentum, with each matrix's update replaced by a nearly orthogonal one.

The arithmetic is that of torch.optim.Muon. That class takes one matrix at a time in bf16, repeats
the work on every rank, and cannot skip a step without asking the host.
"""

from collections import defaultdict
from typing import cast

import torch
from torch import Tensor

from gpt.config import TrainConfig
from gpt.training.world import World

COEFFICIENTS, ITERATIONS = (3.4445, -4.775, 2.0315), 5


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz steps that push the singular values of (N, rows <= columns) towards 1."""
    a, b, c = COEFFICIENTS
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon:
    """Every rank keeps all the momentum, so a checkpoint does not depend on their number."""

    def __init__(
        self,
        parameters: dict[str, Tensor],
        parts: dict[str, int],
        config: TrainConfig,
        world: World,
    ) -> None:
        """`parts` says how many matrices each parameter stacks: three for Q, K and V."""
        self.parameters, self.parts, self.config, self.world = parameters, parts, config, world
        self.state = {"momentum": [torch.zeros_like(tensor) for tensor in parameters.values()]}
        # On a CPU, and on a GPU without bf16, fp32 is the faster.
        is_fast = world.device.is_cuda and world.device.precision == "bf16"
        self.dtype = torch.bfloat16 if is_fast else torch.float32

    def step(self, lr_factor: float, divisor: Tensor, overflowed: Tensor) -> None:
        # A skipped step has a rate of zero, and a gradient of zero that momentum gives no weight.
        active = (~overflowed).float()
        rate = active * self.config.muon_learning_rate * lr_factor
        keep, take = 1 - rate * self.config.weight_decay, active * (1 - self.config.muon_momentum)

        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor, float]]] = defaultdict(list)
        for (name, weight), momentum in zip(self.parameters.items(), self.state["momentum"]):
            gradient = cast(Tensor, weight.grad).div_(divisor).nan_to_num_(0, 0, 0).mul_(active)
            momentum.lerp_(gradient, take)
            update = gradient.lerp_(momentum, self.config.muon_momentum)  # Nesterov's look ahead
            weight.mul_(keep)
            for matrix, part in zip(weight.chunk(self.parts[name]), update.chunk(self.parts[name])):
                tallness = matrix.size(0) / matrix.size(1)
                if tallness > 1:
                    matrix, part = matrix.T, part.T
                by_shape[part.shape].append((matrix, part, max(1, tallness) ** 0.5))

        for group in by_shape.values():
            directions = self._orthogonalise_together([update for _, update, _ in group])
            for (matrix, _, gain), direction in zip(group, directions):
                matrix.addcmul_(direction, rate, value=-gain)

    def _orthogonalise_together(self, updates: list[Tensor]) -> Tensor:
        """Each rank does its share. The last shares are padded to the same size."""
        share = -(-len(updates) // self.world.size)
        mine = updates[self.world.rank * share :][:share]
        padded = torch.stack(mine + updates[:1] * (share - len(mine)))
        return self.world.concatenate(orthogonalise(padded, self.dtype))
