"""metrics.jsonl: a line for each step."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from gpt import files
from gpt.errors import UserError


def _null_is_nan(value: Any) -> Any:
    return math.nan if value is None else value


Measured = Annotated[float, BeforeValidator(_null_is_nan)]
"""A number that may be non-finite. JSON is strict, so it is then written as null."""


class LayerProbe(BaseModel):
    rms: Measured
    mean_over_rms: Measured
    grad_norm: Measured


class StepMetrics(BaseModel):
    step: int
    tokens: int
    loss: Measured
    learning_rate: float
    grad_norm: Measured
    tokens_per_second: float
    seconds: float
    """Training time so far, with validation and checkpoints but without start-up."""
    val_loss: Annotated[float | None, BeforeValidator(_null_is_nan)] = None
    learning_rates: dict[str, float] | None = None
    """By what they move, where `learning_rate` is not the only one."""
    added_losses: dict[str, Measured] | None = None
    """What parts added to what is minimised. `loss` is without it."""
    part_metrics: dict[str, Measured | list[Measured]] | None = None
    probes: list[LayerProbe] | None = None

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


def to_lines(history: Iterable[StepMetrics]) -> str:
    return "".join(step.model_dump_json(exclude_none=True) + "\n" for step in history)


def from_lines(text: str) -> list[StepMetrics]:
    """Whatever follows the last line end is a write in progress, and is left out."""
    return [StepMetrics.model_validate_json(line) for line in text.split("\n")[:-1] if line.strip()]


def are_metrics(path: Path) -> bool:
    """Whether gptlab wrote the file: it starts as ours do, as far as it goes."""
    start, ours = files.head(path, 40), b'{"step":1,"tokens":'
    return path.is_file() and (ours.startswith(start) or start.startswith(ours))


def read_metrics(path: Path) -> list[StepMetrics]:
    try:
        return from_lines(path.read_text("utf-8"))
    except (ValidationError, UnicodeError) as error:
        raise UserError(f"{path} is damaged. Each checkpoint has a copy to restore.") from error
