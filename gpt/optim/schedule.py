"""What happens at each step: its learning rate and its batch. Steps count from 1."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from gpt.config import Config, ModelConfig, TrainConfig
from gpt.model.registry import instantiate, register
from gpt.model.size import count_parameters, flops_per_token

CHINCHILLA_TOKENS_PER_PARAMETER = 20
CODE_BYTES = 2**19  # of the source that a checkpoint keeps


class Step(NamedTuple):
    number: int
    lr_factor: float
    """Multiplies every peak learning rate."""
    batch_size: int
    """Sequences, on all ranks together."""
    first_sequence: int
    """How many sequences the earlier steps have taken."""
    tokens: int
    """Trained on so far, with this step's."""


@dataclass(frozen=True)
class Schedule:
    model: ModelConfig
    train: TrainConfig
    parameters: int
    budget: int
    """In tokens. The last step may go a little past it."""
    tokens_per_step: int

    @classmethod
    def of(cls, config: Config) -> "Schedule":
        parameters = count_parameters(config.model)
        budget = config.train.tokens
        if budget == "chinchilla":
            budget = CHINCHILLA_TOKENS_PER_PARAMETER * parameters
        tokens_per_step = config.train.batch_size * config.model.context_length
        return cls(config.model, config.train, parameters, budget, tokens_per_step)

    def at(self, step: int) -> Step:
        batch_size = self.train.batch_size
        first_sequence = (step - 1) * batch_size
        tokens = step * self.tokens_per_step
        return Step(step, self.lr_factor(step), batch_size, first_sequence, tokens)

    def lr_factor(self, step: int) -> float:
        """A linear warm-up, and then the curve that `train.schedule` names."""
        if step <= self.warmup_steps:
            fraction = step / self.warmup_steps
        else:
            fraction = float(self._curve(step, self.steps))
        return self.train.learning_rate_scale * fraction

    def sample_lr_factors(self) -> list[float]:
        """Those of up to about 16,000 steps, from the first to the last."""
        stride = math.ceil(self.steps / 2**14)
        steps = [*range(1, self.steps, stride), self.steps]
        return [self.lr_factor(step) for step in steps]

    @functools.cached_property
    def _curve(self) -> Callable[[int, int], float]:
        return instantiate("schedule", self.train.schedule, self.train)

    @property
    def steps(self) -> int:
        return -(-self.budget // self.tokens_per_step)  # rounded up

    @property
    def warmup_steps(self) -> int:
        return warmup_steps(self.train, self.steps)

    @property
    def tokens(self) -> int:
        return self.steps * self.tokens_per_step

    @property
    def flops(self) -> int:
        return self.tokens * flops_per_token(self.model)

    @property
    def activations(self) -> int:
        """The values that pass from block to block in the whole run."""
        return self.tokens * self.model.n_layers * self.model.emb_dim

    def disk_needed(self, first_step: int = 0, last_step: int | None = None, kept: int = 0) -> int:
        """The most bytes that these steps add to a folder that has `kept` checkpoints already."""
        last_step = self.steps if last_step is None else last_step
        interval = self.train.checkpoint_interval
        saves = max(1, math.ceil(last_step / interval) - first_step // interval)
        # An old checkpoint is deleted only after its successor is written.
        most_at_once = self.train.keep_checkpoints + self.train.keep_best + 1
        count = min(saves, max(1, most_at_once - kept))
        count += sum(first_step < step <= last_step for step in self.train.keep_steps)

        metrics = 350 * last_step
        checkpoint = 12 * self.parameters + metrics + CODE_BYTES  # weights and up to two moments
        return count * checkpoint + 2 * metrics + CODE_BYTES + 2**20


@functools.lru_cache
def fraction_of(steps: int, fraction: float) -> int:
    # In decimal, as it was typed: in binary, 0.29 x 100 is just under 29.
    return math.floor(Fraction(str(fraction)) * steps)


def warmup_steps(config: TrainConfig, steps: int) -> int:
    if config.warmup_steps is None:
        return fraction_of(steps, config.warmup_fraction)
    return min(config.warmup_steps, steps)


@register("schedule", "cosine")
class Cosine:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    def __call__(self, step: int, steps: int) -> float:
        floor = self.config.final_lr_fraction
        warmup = warmup_steps(self.config, steps)
        progress = (step - warmup) / (steps - warmup)
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


@register("schedule", "warmup_hold_decay")
class WarmupHoldDecay:
    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    def __call__(self, step: int, steps: int) -> float:
        floor = self.config.final_lr_fraction
        after_warmup = steps - warmup_steps(self.config, steps)
        falling = min(after_warmup, fraction_of(steps, self.config.decay_fraction))
        height = min(1, (steps - step) / falling) if falling else 1
        return floor + (1 - floor) * height
