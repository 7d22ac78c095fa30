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
"""A number that may be NaN or infinite. JSON has neither, so it is then written as null."""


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
    """The rate of each group of parameters, if there is more than one rate."""
    added_losses: dict[str, Measured] | None = None
    """The terms that parts added with `gpt.add_loss`. `loss` does not include them."""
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
    """Whether gptlab wrote the file. It may be empty, or cut off within its first line."""
    our_start = b'{"step":1,"tokens":'
    return path.is_file() and our_start.startswith(files.head(path, len(our_start)))


def read_metrics(path: Path) -> list[StepMetrics]:
    try:
        return from_lines(path.read_text("utf-8"))
    except (ValidationError, UnicodeError) as error:
        raise UserError(f"{path} is damaged. Restore it from the copy in a checkpoint.") from error
