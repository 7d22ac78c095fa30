"""The share of the peak rate at each step after the warm-up. Steps count from 1."""

import functools
import math
from fractions import Fraction

from gpt.config import TrainConfig
from gpt.model.registry import register


@functools.lru_cache
def share_of(steps: int, fraction: float) -> int:
    # In decimal, as it was typed: in binary, 0.29 x 100 is just under 29.
    return math.floor(Fraction(str(fraction)) * steps)


def warmup_steps(config: TrainConfig, steps: int) -> int:
    given = config.warmup_steps
    return share_of(steps, config.warmup_fraction) if given is None else min(given, steps)


@register("schedule", "cosine")
class Cosine:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    def __call__(self, step: int, steps: int) -> float:
        floor, warmup = self.config.final_lr_fraction, warmup_steps(self.config, steps)
        progress = (step - warmup) / (steps - warmup)
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


@register("schedule", "warmup_hold_decay")
class WarmupHoldDecay:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    def __call__(self, step: int, steps: int) -> float:
        floor, warmup = self.config.final_lr_fraction, warmup_steps(self.config, steps)
        falling = min(steps - warmup, share_of(steps, self.config.decay_fraction))
        return floor + (1 - floor) * (min(1, (steps - step) / falling) if falling else 1)
