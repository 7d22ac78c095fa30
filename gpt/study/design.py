"""From a study file to the config of every run."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from gpt.config import Config
from gpt.config.loading import (
    Setting,
    complaint,
    file_settings,
    flatten,
)
from gpt.config.shipped import STUDIES, find
from gpt.config.values import Count, Positive, Section, Whole
from gpt.config.yaml_file import read_yaml
from gpt.errors import UserError, suggest
from gpt.records.code_folder import CODE_FOLDER
from gpt.records.run_folder import RunFolder
from gpt.study.grid import MAX_RUNS, Grid
from gpt.training.plan import Plan
from gpt.training.recipe import Recipe, Resolver

CONTROL = "rounding-control"


class StudyFile(Section):
    base: str
    imports: list[str] | str | None = None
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
    recipe: Recipe
    has_own_seed: bool

    @property
    def config(self) -> Config:
        return self.recipe.config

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
    def code_folder(self) -> Path:
        """Where the study keeps the files that it read at its start, for all its runs to import."""
        return self.out / CODE_FOLDER / self.cell.recipe.code.digest

    @property
    def log_file(self) -> Path:
        return self.folder.path.with_suffix(".log")


@dataclass(frozen=True)
class Study:
    name: str
    file: StudyFile
    arms: dict[str, list[Cell]]
    out: Path
    trust_code: bool

    @property
    def cells(self) -> list[Cell]:
        return [cell for cells in self.arms.values() for cell in cells]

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


def load_study(
    name: str, out: Path, overrides: Iterable[Setting] = (), *, trust_code: bool = False
) -> Study:
    path = find(name, among=STUDIES)
    file = _read(path)
    arms = {
        arm: flatten(keys or {}, f"{path}, arm {arm}", path.parent)
        for arm, keys in file.arms.items()
    }
    if file.control:
        arms[CONTROL] = [*arms[file.baseline], Setting("train.nudge", True, str(path))]
    bases = {}
    for arm, own in arms.items():
        named = next((str(s.value) for s in own if s.key == "extends"), file.base)
        bases[arm] = file_settings(find(named, named_in=path))
        arms[arm] = [setting for setting in own if setting.key != "extends"]
    shared = [
        *flatten({"imports": file.imports}, str(path), path.parent),
        *flatten(file.set or {}, str(path), path.parent),
        *flatten(file.grid or {}, f"{path}, grid"),
        *overrides,
    ]

    grid = Grid(Resolver(trust_code), MAX_RUNS // (len(arms) * len(file.seeds)))
    # A budget can depend on the model's size or on an arm's base, so the baseline's goes for all.
    own = [setting for setting in arms[file.baseline] if setting.key != "train.tokens"]
    first = grid.points(bases[file.baseline], shared, own)[0][1].config
    if not any(s.key == "train.tokens" and isinstance(s.value, list) for s in shared):
        shared.append(Setting("train.tokens", Plan.of(first).budget, str(path)))
    cells = {
        arm: [
            Cell(arm, tuned, recipe, any(setting.key == "train.seed" for setting in own))
            for tuned, recipe in grid.points(bases[arm], shared, own)
        ]
        for arm, own in arms.items()
    }
    grid.refuse_unused(shared)
    return Study(path.stem, file, cells, out, trust_code)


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


def _folder_name(name: str) -> str:
    """Safe as one part of a path, and distinct even where letter case is ignored."""
    plain = re.sub(r"[^a-z0-9_.=+-]+", "-", name.lower()).strip(".-")[:60]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
