"""From a study file to the config of every run."""

import hashlib
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from gpt.config import Config
from gpt.config.loading import (
    Setting,
    build_config,
    complaint,
    file_settings,
    flatten,
    override_settings,
)
from gpt.config.shipped import STUDIES, find
from gpt.config.values import Count, Positive, Section, Whole
from gpt.config.yaml_file import read_yaml
from gpt.errors import UserError, suggest
from gpt.model.build import check_choices
from gpt.records.run_folder import RunFolder
from gpt.training.plan import Plan
from gpt.training.start import inherit

MAX_RUNS = 2000
CONTROL = "rounding-control"


class StudyFile(Section):
    base: str
    set: dict[str, Any] | None = None
    seeds: Annotated[list[Whole], Field(min_length=1)]
    baseline: str
    arms: Annotated[dict[str, dict[str, Any] | None], Field(min_length=1)]
    grid: dict[str, Any] | None = None
    grid_seeds: Count | None = None
    control: bool = False
    margin: Positive = 0.01


@dataclass(frozen=True)
class Cell:
    """An arm at one point of its grid."""

    arm: str
    tuned: dict[str, Any]
    config: Config
    has_own_seed: bool

    @property
    def label(self) -> str:
        return ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in self.tuned.items())


@dataclass(frozen=True)
class Trial:
    """One run of a study."""

    cell: Cell
    seed: int
    out: Path

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.cell.arm, self.cell.label, f"seed {self.seed}"]))

    @property
    def config(self) -> Config:
        config = self.cell.config
        return config if self.cell.has_own_seed else config.updated(train={"seed": self.seed})

    @property
    def folder(self) -> RunFolder:
        parts = (_folder_name(name) for name in (self.cell.arm, self.cell.label) if name)
        return RunFolder(self.out.joinpath("runs", *parts, f"seed-{self.seed}"))

    @property
    def config_file(self) -> Path:
        return self.folder.path.with_suffix(".yaml")

    @property
    def log_file(self) -> Path:
        return self.folder.path.with_suffix(".log")


@dataclass(frozen=True)
class Study:
    name: str
    file: StudyFile
    arms: dict[str, list[Cell]]
    out: Path

    def trials(self, cell: Cell, *, grid_only: bool = False) -> list[Trial]:
        seeds = self.file.seeds[: self.file.grid_seeds] if grid_only else self.file.seeds
        return [Trial(cell, seed, self.out) for seed in seeds]

    def planned(self) -> list[Trial]:
        """As many runs as there will be. Each arm's first cell stands in for its best."""
        return [
            trial
            for cells in self.arms.values()
            for cell in cells
            for trial in self.trials(cell, grid_only=cell is not cells[0])
        ]


def load_study(name: str, out: Path, overrides: tuple[str, ...] = ()) -> Study:
    path = find(name, among=STUDIES)
    file = _read(path)
    arms = {arm: flatten(keys or {}, f"{path}, arm {arm}") for arm, keys in file.arms.items()}
    if file.control:
        arms[CONTROL] = [*arms[file.baseline], Setting("train.nudge", True, str(path))]
    bases = {}
    for arm, own in arms.items():
        named = next((str(s.value) for s in own if s.key == "extends"), file.base)
        bases[arm] = file_settings(find(named, named_in=path))
        arms[arm] = [setting for setting in own if setting.key != "extends"]
    shared = [*flatten(file.set or {}, str(path)), *flatten(file.grid or {}, f"{path}, grid")]
    shared += override_settings(overrides)

    most = MAX_RUNS // (len(arms) * len(file.seeds))
    # A budget can depend on the model's size or on an arm's base, so the baseline's goes for all.
    own = [setting for setting in arms[file.baseline] if setting.key != "train.tokens"]
    first = _cells(file.baseline, bases[file.baseline], shared, own, most)[0].config
    if not any(s.key == "train.tokens" and isinstance(s.value, list) for s in shared):
        shared.append(Setting("train.tokens", Plan.of(first).budget, str(path)))
    cells = {arm: _cells(arm, bases[arm], shared, own, most) for arm, own in arms.items()}
    return Study(path.stem, file, cells, out)


def _read(path: Path) -> StudyFile:
    values = {key.strip().lower(): value for key, value in read_yaml(path).items()}
    for key in sorted(values.keys() - StudyFile.model_fields.keys()):
        raise UserError(f"{path}: unknown key {key}. {suggest(key, StudyFile.model_fields)}")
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
    return file


def _cells(
    arm: str, base: list[Setting], shared: list[Setting], own: list[Setting], most: int
) -> list[Cell]:
    """A setting whose value is a list is tuned. An arm's own value replaces the grid's."""
    settings = list({setting.key: setting for setting in [*shared, *own]}.values())
    lists = [setting for setting in settings if isinstance(setting.value, list)]
    for key, values, origin in lists:
        if not values or len(set(map(str, values))) < len(values):
            raise UserError(f"{origin}: list each value of {key} once, and at least one.")
    if math.prod(len(setting.value) for setting in lists) > most:
        raise UserError(f"The study is over the limit of {MAX_RUNS:,} runs. Split it up.")

    cells = []
    for point in itertools.product(*(setting.value for setting in lists)):
        tuned = {setting.key: value for setting, value in zip(lists, point)}
        chosen = [s._replace(value=tuned.get(s.key, s.value)) for s in settings]
        config = inherit(build_config([*base, *chosen]))
        check_choices(config.model, f"Arm {arm}")
        cells.append(Cell(arm, tuned, config, any(s.key == "train.seed" for s in own)))
    return cells


def _folder_name(name: str) -> str:
    """Safe as one part of a path, and distinct even where letter case is ignored."""
    plain = re.sub(r"[^a-z0-9_.=+-]+", "-", name.lower()).strip(".-")[:60]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
