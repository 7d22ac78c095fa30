"""Remember the speed of runs and benchmarks on this machine, for --dry-run's estimates."""

import hashlib
import json
import statistics
from collections.abc import Sequence
from contextlib import suppress

from pydantic import BaseModel

from gpt import files
from gpt.config import Config
from gpt.errors import UserError
from gpt.model.size import flops_per_token

# Beside the model, these decide how long a step takes.
STEP_KEYS = {
    "batch_size", "microbatch_size", "optimizer", "precision", "compile", "loss_chunk",
    "deterministic",
}  # fmt: skip
FEWEST_STEPS = 10


class Rate(BaseModel):
    device: str
    ranks: int
    step: str
    """A hash that is equal for configs whose steps do the same work."""
    flops_per_step: int
    seconds_per_step: float
    other_seconds: float | None
    """The time spent starting, compiling, validating, saving and testing. None for a benchmark."""


def step_key(config: Config) -> str:
    return _digest([config.model.model_dump(), config.train.model_dump(include=STEP_KEYS)])


def flops_per_step(config: Config) -> int:
    return config.train.batch_size * config.model.context_length * flops_per_token(config.model)


def remember_rate(
    config: Config,
    device: str,
    ranks: int,
    tokens_per_second: Sequence[float],
    wall_seconds: float | None = None,
) -> None:
    """A run gives the speed of each of its steps, and its total time as `wall_seconds`."""
    if wall_seconds is not None and len(tokens_per_second) < FEWEST_STEPS:
        return
    tokens = config.train.batch_size * config.model.context_length
    step = tokens / statistics.median(tokens_per_second)
    rate = Rate(
        device=device,
        ranks=ranks,
        step=step_key(config),
        flops_per_step=flops_per_step(config),
        seconds_per_step=step,
        other_seconds=wall_seconds and max(0, wall_seconds - step * len(tokens_per_second)),
    )
    path = files.cache_folder() / "rates" / _digest([device, ranks, rate.step])
    with suppress(UserError, OSError):  # a run must not fail because the cache is not writable
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(path, rate.model_dump_json())


def known_rates() -> list[Rate]:
    rates = []
    for path in sorted(files.cache_folder().glob("rates/[!.]*")):
        with suppress(ValueError):
            rates.append(Rate.model_validate(files.peek_json(path)))
    return rates


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
