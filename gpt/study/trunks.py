"""Rungs that differ only in their budget share the steps on which their schedules agree.

A run that branches there ends in the same bytes as one that starts afresh, so whether it did is no
part of its identity.
"""

from dataclasses import dataclass, field
from pathlib import Path

from gpt.config import Config
from gpt.config.schema import SCHEDULE_KEYS
from gpt.optim.schedule import Schedule
from gpt.records.checkpoint import manifests, newest_manifest
from gpt.study.design import Study
from gpt.study.grid import meaning
from gpt.study.trials import Outcomes, Trial, Variant

MAY_DIFFER = {f"train.{key}" for key in ("tokens", *SCHEDULE_KEYS) if key != "schedule"}
LEAST_SHARE = 0.1  # of the shorter run. Less is not worth waiting for


@dataclass
class Trunks:
    study: Study
    _steps: dict[tuple[Variant, Variant], int] = field(default_factory=dict)

    def shared_steps(self, cell: Variant) -> int:
        """With the same arm at the rung below, whichever point that chooses."""
        return self._between(self.study.rungs[cell.rung][cell.arm][0], -1)

    def kept_steps(self, cell: Variant) -> tuple[int, ...]:
        """Its own, and the one at which the rung above leaves it."""
        step = self._between(self.study.rungs[cell.rung][cell.arm][0], 1)
        return tuple(sorted({*cell.config.train.keep_steps, step} - {0}))

    def twins(self, trial: Trial) -> list[Trial]:
        """The same run at lower rungs, where it shares steps with them."""
        rungs, cell = list(self.study.rungs), trial.cell
        return [
            Trial(other, trial.seed, trial.out)
            for other in [*self.study.cells, *self.study.moved_cells]
            if other.arm == cell.arm and rungs.index(other.rung) < rungs.index(cell.rung)
            if _point(other) == _point(cell) and self._shared(other, cell)
        ]

    def ready(self, awaited: list[Trial]) -> list[Trial]:
        """Without those whose trunk a lower rung may yet train."""
        busy = {trial.cell.rung for trial in awaited}

        def waits(trial: Trial) -> bool:
            return any(
                t.cell.rung in busy and not t.folder.report_file.exists() for t in self.twins(trial)
            )

        return [trial for trial in awaited if not waits(trial)]

    def branch_point(self, trial: Trial, outcomes: Outcomes) -> Path | str | None:
        if begun := newest_manifest(trial.folder):
            return begun.config.train.branch_from
        found = [
            (manifest.step, path)
            for twin in self.twins(trial)
            if outcomes.of(twin).status == "completed"
            for path, manifest in manifests(twin.folder)
            if 0 < manifest.step <= self._shared(twin.cell, trial.cell)
        ]
        return max(found)[1] if found else None

    def _between(self, cell: Variant, direction: int) -> int:
        rungs = list(self.study.rungs)
        if not 0 <= (index := rungs.index(cell.rung) + direction) < len(rungs):
            return 0
        other = self.study.rungs[rungs[index]][cell.arm][0]
        return self._shared(cell, other) if direction > 0 else self._shared(other, cell)

    def _shared(self, lower: Variant, upper: Variant) -> int:
        if (lower, upper) not in self._steps:
            is_alike = differ_in_budget(lower, upper)
            self._steps[lower, upper] = _agreeing(lower.config, upper.config) if is_alike else 0
        return self._steps[lower, upper]


def differ_in_budget(one: Variant, other: Variant) -> bool:
    ours, theirs = one.config, other.config
    has_same_inputs = (ours.data.dataset, one.recipe.code.digest) == (
        theirs.data.dataset,
        other.recipe.code.digest,
    )
    return (
        has_same_inputs and not ours.train.parent and ours.differences(theirs).keys() <= MAY_DIFFER
    )


def _point(cell: Variant) -> dict[str, object]:
    return {key: meaning(value) for key, value in cell.tuned.items()}


def _agreeing(lower: Config, upper: Config) -> int:
    short, long = Schedule.of(lower), Schedule.of(upper)
    steps = range(1, min(short.steps, long.steps - 1) + 1)
    same = next((n - 1 for n in steps if short.lr_factor(n) != long.lr_factor(n)), len(steps))
    return same if same > short.warmup_steps and same >= LEAST_SHARE * short.steps else 0
