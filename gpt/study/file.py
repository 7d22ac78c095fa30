"""A study's YAML file: its keys, and the checks that need nothing but the file."""

from itertools import count, islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from gpt.config.loading import complaint
from gpt.config.values import Count, Name, Positive, Section, Whole
from gpt.config.yaml_file import read_yaml
from gpt.errors import UserError, suggest
from gpt.study.statistics import InterimAnalyses

CONTROL = "rounding-control"
FIRST_TUNING_SEED = 1001
MAX_LOOKS = 200

Settings = dict[str, Any] | None


class SeedRange(Section):
    min: Annotated[Count, Field(ge=2)] = 3
    max: Annotated[Count, Field(le=MAX_LOOKS)]


class StudyFile(Section):
    base: str
    imports: list[str] | str | None = None
    set: Settings = None
    seeds: Annotated[list[Whole], Field(min_length=1)]
    """For a range, the seeds from 1 to `max`."""
    baseline: str
    arms: Annotated[dict[str, Settings], Field(min_length=1)]
    ladder: Annotated[dict[str, Settings], Field(min_length=2)] | None = None
    grid: Settings = None
    grid_seeds: Annotated[Count, Field(le=100)] = 2
    grid_extensions: Annotated[Whole, Field(le=20)] = 3
    test_set: Name | None = None
    control: bool = False
    margin: Positive = 0.01
    noise: Positive = 0.019  # the reference recipe's

    @property
    def tuning_seeds(self) -> list[int]:
        """None of them is tested, or a point that won by luck would keep that luck in the test."""
        unused = (seed for seed in count(FIRST_TUNING_SEED) if seed not in self.seeds)
        return list(islice(unused, self.grid_seeds))


def read_study_file(path: Path) -> tuple[StudyFile, InterimAnalyses]:
    values = _known_keys(read_yaml(path), StudyFile, path)
    looks = None
    seeds = values.get("seeds")
    if isinstance(seeds, dict):
        looks = _read_range(_known_keys(seeds, SeedRange, path, "seeds."), path)
        values["seeds"] = list(range(1, looks.last + 1))
    elif isinstance(seeds, str):
        raise UserError(f"{path}: seeds should be a list, as [1, 2, 3], or {{min: 3, max: 20}}.")
    try:
        file = StudyFile.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{path}: {complaint(error)[1]}") from error
    if file.baseline not in file.arms:
        hint = suggest(file.baseline, file.arms)
        raise UserError(f"{path}: the baseline {file.baseline} is not an arm. {hint}")
    if len(set(file.seeds)) < len(file.seeds):
        raise UserError(f"{path}: a seed is listed twice, and would count twice. Remove one.")
    if file.control and CONTROL in file.arms:
        raise UserError(f"{path}: `control: true` adds the arm {CONTROL}. Rename yours.")
    if any(not name.strip() for name in [*file.arms, *(file.ladder or ())]):
        raise UserError(f"{path}: an arm or a rung has an empty name. Give it one.")
    return file, looks or InterimAnalyses(len(file.seeds), len(file.seeds))


def _known_keys(
    given: dict[str, Any], kind: type[Section], path: Path, prefix: str = ""
) -> dict[str, Any]:
    """Refuse unknown keys, and drop empty ones so that they take their defaults."""
    values = {key.strip().lower(): value for key, value in given.items()}
    for key in sorted(values.keys() - kind.model_fields.keys()):
        raise UserError(f"{path}: unknown key {prefix}{key}. {suggest(key, kind.model_fields)}")
    return {key: value for key, value in values.items() if value is not None}


def _read_range(values: dict[str, Any], path: Path) -> InterimAnalyses:
    try:
        seeds = SeedRange.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{path}: seeds.{complaint(error)[1]}") from error
    if seeds.min > seeds.max:
        raise UserError(f"{path}: seeds.min ({seeds.min}) is above seeds.max. Lower it.")
    return InterimAnalyses(seeds.min, seeds.max)
