"""What a config amounts to: steps, tokens, the learning rate at each step, and disk."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gpt.config import Config, ModelConfig, TrainConfig
from gpt.model.registry import instantiate
from gpt.model.size import count_parameters, flops_per_token
from gpt.optim.schedules import warmup_steps

CHINCHILLA_TOKENS_PER_PARAMETER = 20
CODE_BYTES = 2**19  # of the source that a checkpoint keeps


@dataclass(frozen=True)
class Schedule:
    model: ModelConfig
    train: TrainConfig
    parameters: int
    budget: int
    tokens_per_step: int

    @classmethod
    def of(cls, config: Config) -> "Schedule":
        parameters = count_parameters(config.model)
        budget = config.train.tokens
        if budget == "chinchilla":
            budget = CHINCHILLA_TOKENS_PER_PARAMETER * parameters
        per_step = config.train.batch_size * config.model.context_length
        return cls(config.model, config.train, parameters, budget, per_step)

    @property
    def steps(self) -> int:
        return -(-self.budget // self.tokens_per_step)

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

    @property
    def warmup_steps(self) -> int:
        return warmup_steps(self.train, self.steps)

    @cached_property
    def schedule(self) -> Callable[[int, int], float]:
        return instantiate("schedule", self.train.schedule, self.train)

    def lr_factor(self, step: int) -> float:
        """What multiplies every rate at `step` (from 1): a linear rise, then the schedule."""
        is_rising = step <= self.warmup_steps
        share = step / self.warmup_steps if is_rising else float(self.schedule(step, self.steps))
        return self.train.learning_rate_scale * share

    def sample_schedule(self) -> list[float]:
        """The factors of up to 16,384 steps, from the first to the last."""
        stride = -(-self.steps // 2**14)
        return [self.lr_factor(step) for step in (*range(1, self.steps, stride), self.steps)]

    def disk_needed(self, first_step: int = 0, last_step: int | None = None, kept: int = 0) -> int:
        """The most bytes that these steps add to a folder that has `kept` checkpoints already."""
        interval = self.train.checkpoint_interval
        last_step = self.steps if last_step is None else last_step
        saves = max(1, -(-last_step // interval) - first_step // interval)
        chosen = sum(first_step < step <= last_step for step in self.train.keep_steps)
        # An old checkpoint is deleted only once its successor is safe.
        at_once = self.train.keep_checkpoints + self.train.keep_best + 1
        metrics = 350 * last_step
        checkpoint = 12 * self.parameters + metrics + CODE_BYTES  # weights and up to two moments
        return (min(saves, max(1, at_once - kept)) + chosen) * checkpoint + 2 * metrics + 2**20
