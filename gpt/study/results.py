"""study.json: what a study shows."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from gpt import files
from gpt.errors import UserError
from gpt.records.run_folder import read_record
from gpt.study.statistics import Verdict

FORMAT_VERSION = 2
RESULT_FILE = "study.json"

Trend = Literal["holds", "fades", "flips", "appears", "undecided"]


class RunResult(BaseModel):
    seed: int
    status: str
    """A report's status, or else crashed or pending."""
    test_loss: float | None
    val_loss: float | None
    folder: str
    skipped_steps: int | None = None
    train_seconds: float | None = None

    @property
    def is_finished(self) -> bool:
        return self.status in ("completed", "diverged")


class GridPoint(BaseModel):
    settings: dict[str, Any]
    val_loss: float | None
    """The mean over the grid's seeds, if all of them completed."""
    runs: list[RunResult]
    chosen: bool


class Ratio(BaseModel):
    """The arm's over the baseline's: a geometric mean, with its 95% paired interval."""

    value: float
    interval: tuple[float, float]
    pairs: int


class ArmResult(BaseModel):
    runs: list[RunResult]
    mean: float | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    verdict: Verdict | None = None
    seeds_needed: int | None = None
    speed: Ratio | None = None
    time: Ratio | None = None
    notes: list[str]
    grid: list[GridPoint]
    settings: dict[str, Any] = {}
    """Where it differs from the baseline, or for the baseline from gptlab's defaults."""
    side_effects: list[str] = []
    """What else changes where it replaces one of the baseline's parts."""
    parameters: int | None = None
    tokens: int | None = None


class RungResult(BaseModel):
    arms: dict[str, ArmResult]
    flops: int | None = None
    """The FLOPs of one run of the baseline."""
    setup: dict[str, str] = {}
    """The model, budget, data, code and hardware, in words."""


class StudyResult(RungResult):
    """With a ladder, `arms` are the top rung's. Format 1 lacks the fields that have defaults."""

    format: int = FORMAT_VERSION
    name: str
    baseline: str
    margin: float
    seeds: dict[str, int] = {}
    """The `min` and the `max`, which are equal for a list."""
    rungs: dict[str, RungResult] = {}
    trends: dict[str, Trend] = {}
    overrides: dict[str, str] = {}
    accepted_changes: list[str] = []
    """A digest of each change of code that `--accept-code-change` has let through."""
    csv_sha256: str | None = None

    @property
    def all_rungs(self) -> dict[str, RungResult]:
        return self.rungs or {"": self}

    @property
    def all_arms(self) -> list[ArmResult]:
        return [arm for rung in self.all_rungs.values() for arm in rung.arms.values()]

    @property
    def grid_points(self) -> list[GridPoint]:
        return [point for arm in self.all_arms for point in arm.grid]

    @property
    def is_finished(self) -> bool:
        groups: list[ArmResult | GridPoint] = [*self.all_arms, *self.grid_points]
        return all(run.is_finished for group in groups for run in group.runs)


def read_result(folder: Path) -> StudyResult | None:
    """None if the folder has no study.json that gptlab wrote."""
    path = folder / RESULT_FILE
    if not {"format", "arms"} <= files.peek_json(path).keys():
        return None
    try:
        return read_record(path, StudyResult, FORMAT_VERSION)
    except ValueError as error:
        raise UserError(f"{path} is damaged. Move it away, and run the study again.") from error
