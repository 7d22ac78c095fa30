"""A study's runs: what each is made of, where it goes, and how it ended."""

import hashlib
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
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
MAX_SKIPPED_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class Variant:
    """An arm at one rung of the ladder, and at one point of its grid."""

    rung: str
    """Empty in a study without a ladder."""
    arm: str
    tuned: dict[str, Any]
    settings: list[Setting]
    spec: RunSpec
    warning: str | None = None

    @property
    def config(self) -> Config:
        return self.spec.config

    @cached_property
    def values(self) -> dict[str, float | str]:
        return {key: normalized(value) for key, value in self.tuned.items()}

    @cached_property
    def numbers(self) -> dict[str, float]:
        return {key: value for key, value in self.values.items() if isinstance(value, float)}

    @property
    def point(self) -> dict[str, Any]:
        """Its tuned values as names and reports show them, without this machine's paths."""
        return {shown_key(k): replace_paths(v, distinct_name) for k, v in self.tuned.items()}

    @property
    def label(self) -> str:
        return ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in self.point.items())

    @property
    def name(self) -> str:
        return join_names(self.rung, self.arm, self.label)

    def code_folder(self, out: Path) -> Path:
        """Where the study copies the user's files at its start, for its runs to import."""
        return out / CODE_FOLDER / self.spec.code.digest


@dataclass(frozen=True)
class Trial:
    """One run of a study."""

    variant: Variant
    seed: int
    out: Path = field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.variant.name}, seed {self.seed}"

    @property
    def folder(self) -> RunFolder:
        parts = (folder_name(name) for name in (self.variant.arm, self.variant.label) if name)
        home = self.out / rung_folder(self.variant.rung)
        return RunFolder(home.joinpath("runs", *parts, f"seed-{self.seed}"))

    @property
    def config_file(self) -> Path:
        return self.folder.path.with_suffix(".yaml")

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

    @property
    def is_awaited(self) -> bool:
        return self.status in ("stopped", "pending")

    @property
    def changed_files(self) -> set[str]:
        """The files that changed during or after the run, with the user's consent."""
        changes = self.report.code_changes if self.report else []
        return {*self.changed_since, *(name for change in changes for name in change.names)}

    @property
    def skipped_too_much(self) -> bool:
        report = self.report
        return bool(report and report.skipped_steps > MAX_SKIPPED_FRACTION * report.steps)


class Outcomes(Protocol):
    """All that a study's decisions depend on."""

    def of(self, trial: Trial) -> Outcome: ...

    def can_run(self, variant: Variant) -> bool: ...


def normalized(value: Any) -> float | str:
    """The same for two spellings of one value, such as 8e-3 and 0.008."""
    with suppress(ValueError):
        number = float(str(value))
        if math.isfinite(number):
            return number
    return str(value).lower()


def join_names(*names: str | None) -> str:
    return ", ".join(name for name in names if name)


def rung_folder(rung: str) -> Path:
    return Path("rungs", folder_name(rung)) if rung else Path()


def folder_name(name: str) -> str:
    """Safe as one part of a path, and distinct even where letter case is ignored."""
    plain = re.sub(r"[^a-z0-9_.=+-]+", "-", name.lower()).strip(".-")[:60]
    return name if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
