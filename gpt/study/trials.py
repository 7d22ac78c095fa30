"""A study's runs: what each is made of, where it goes, and how it ended."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from gpt.config import Config
from gpt.config.loading import Setting
from gpt.records.code_folder import CODE_FOLDER
from gpt.records.local_paths import distinct_name, replace_paths, shown_key
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.training.spec import RunSpec

# A run that skips more of its steps has not had the budget that the others have.
MOST_SKIPPED = 0.05


@dataclass(frozen=True, eq=False)
class Variant:
    """An arm at one rung of the ladder, and at one point of its grid."""

    rung: str
    """Empty in a study without a ladder."""
    arm: str
    tuned: dict[str, Any]
    settings: list[Setting]
    recipe: RunSpec
    remark: str | None = None

    @property
    def config(self) -> Config:
        return self.recipe.config

    @property
    def point(self) -> dict[str, Any]:
        """Its tuned values as names and reports show them, without this machine's paths."""
        return {shown_key(k): replace_paths(v, distinct_name) for k, v in self.tuned.items()}

    @property
    def label(self) -> str:
        return ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in self.point.items())

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.rung, self.arm, self.label]))


@dataclass(frozen=True)
class Trial:
    """One run of a study."""

    cell: Variant
    seed: int
    out: Path = field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.cell.name}, seed {self.seed}"

    @property
    def folder(self) -> RunFolder:
        parts = (folder_name(name) for name in (self.cell.arm, self.cell.label) if name)
        home = self.out / rung_folder(self.cell.rung)
        return RunFolder(home.joinpath("runs", *parts, f"seed-{self.seed}"))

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
class Outcome:
    status: str
    """completed, diverged or crashed, or else stopped or pending."""
    val_loss: float | None = None
    test_loss: float | None = None
    report: RunReport | None = None
    changed_since: Sequence[str] = ()
    """The files that have changed since it ran, where the user has accepted that."""

    @property
    def is_awaited(self) -> bool:
        return self.status in ("stopped", "pending")

    @property
    def skipped_too_much(self) -> bool:
        return bool(self.report and self.report.skipped_steps > MOST_SKIPPED * self.report.steps)


class Outcomes(Protocol):
    """All that a study's decisions depend on."""

    def of(self, trial: Trial) -> Outcome: ...

    def can_run(self, cell: Variant) -> bool: ...


def rung_folder(rung: str) -> Path:
    return Path("rungs", folder_name(rung)) if rung else Path()


def folder_name(name: str) -> str:
    """Safe as one part of a path, and distinct even where letter case is ignored."""
    plain = re.sub(r"[^a-z0-9_.=+-]+", "-", name.lower()).strip(".-")[:60]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
