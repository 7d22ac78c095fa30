"""A smooth bound on the logits."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitCap:
    bound: float | None = None
    curve: str = "tanh"

    def __call__(self, logits: Tensor) -> Tensor:
        if not self.bound:
            return logits
        if self.curve == "tanh":
            return self.bound * torch.tanh(logits / self.bound)
        return self.bound * logits * torch.rsqrt(logits.square() + self.bound**2)

    def apply_in_place(self, logits: Tensor) -> Tensor | None:
        """Cap the logits, and return the cap's derivative at each. None if there is no cap."""
        if not self.bound:
            return None
        if self.curve == "tanh":
            slope = 1 - logits.div_(self.bound).tanh_().square()
            logits *= self.bound
            return slope
        factor = logits.square().add_(self.bound**2).rsqrt_().mul_(self.bound)
        logits *= factor
        return factor.pow_(3)


NO_CAP = LogitCap()
