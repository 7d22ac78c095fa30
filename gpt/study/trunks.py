"""Rungs that differ only in their budget share their first steps, while their schedules agree.

A run that branches from a lower rung ends with the same weights as one that starts from step 0.
So a study accepts a finished run whether or not it branched.
"""

from dataclasses import dataclass, field

from gpt.config import Config
from gpt.config.schema import SCHEDULE_KEYS
from gpt.optim.schedule import Schedule
from gpt.records.checkpoint import manifests, newest_manifest
from gpt.study.design import Study
from gpt.study.trials import Outcomes, Trial, Variant

BUDGET_KEYS = {f"train.{key}" for key in ("tokens", *SCHEDULE_KEYS) if key != "schedule"}
MIN_SHARED_FRACTION = 0.1  # of the shorter run. Less is not worth waiting for


@dataclass
class Trunks:
    study: Study
    _steps: dict[tuple[Variant, Variant], int] = field(default_factory=dict)

    def shared_steps(self, variant: Variant) -> int:
        """The steps that its arm shares with the rung below, judged by each grid's first point."""
        return self._shared_below(variant.arm, self._level(variant))

    def kept_steps(self, variant: Variant) -> tuple[int, ...]:
        """Its own `train.keep_steps`, and the step at which the rung above branches from it."""
        step = self._shared_below(variant.arm, self._level(variant) + 1)
        return tuple(sorted({*variant.config.train.keep_steps, step} - {0}))

    def lower_trials(self, trial: Trial) -> list[Trial]:
        """The trials at lower rungs that have its arm, point and seed, and share steps with it."""
        variant = trial.variant
        return [
            Trial(other, trial.seed, trial.out)
            for other in self.study.variants + self.study.added_variants
            if other.arm == variant.arm and self._level(other) < self._level(variant)
            if other.values == variant.values and self._shared(other, variant)
        ]

    def ready(self, awaited: list[Trial]) -> list[Trial]:
        """Leave out the trials whose first steps a lower rung may still train."""
        busy_rungs = {trial.variant.rung for trial in awaited}

        def may_still_train(lower: Trial) -> bool:
            return lower.variant.rung in busy_rungs and not lower.folder.report_file.exists()

        return [t for t in awaited if not any(map(may_still_train, self.lower_trials(t)))]

    def branch_point(self, trial: Trial, outcomes: Outcomes) -> str | None:
        """The latest checkpoint that it can start from. A run that has begun keeps its choice."""
        begun = newest_manifest(trial.folder)
        if begun:
            return begun.config.train.branch_from
        checkpoints = [
            (manifest.step, path)
            for lower in self.lower_trials(trial)
            if outcomes.of(lower).status == "completed"
            for path, manifest in manifests(lower.folder)
            if 0 < manifest.step <= self._shared(lower.variant, trial.variant)
        ]
        return str(max(checkpoints)[1]) if checkpoints else None

    def _level(self, variant: Variant) -> int:
        return list(self.study.rungs).index(variant.rung)

    def _shared_below(self, arm: str, level: int) -> int:
        rungs = list(self.study.rungs.values())
        if not 0 < level < len(rungs):
            return 0
        return self._shared(rungs[level - 1][arm][0], rungs[level][arm][0])

    def _shared(self, lower: Variant, upper: Variant) -> int:
        if (lower, upper) not in self._steps:
            can_share = differ_only_in_budget(lower, upper)
            self._steps[lower, upper] = _same_steps(lower.config, upper.config) if can_share else 0
        return self._steps[lower, upper]


def differ_only_in_budget(one: Variant, other: Variant) -> bool:
    return (
        one.config.data.dataset == other.config.data.dataset
        and one.spec.code.digest == other.spec.code.digest
        and not one.config.train.parent
        and one.config.differences(other.config).keys() <= BUDGET_KEYS
    )


def _same_steps(lower: Config, upper: Config) -> int:
    """How many first steps have the same learning rate, or 0 if they are too few to share."""
    short, long = Schedule.of(lower), Schedule.of(upper)
    limit = min(short.steps, long.steps - 1)
    same = 0
    while same < limit and short.lr_factor(same + 1) == long.lr_factor(same + 1):
        same += 1
    return same if same > short.warmup_steps and same >= MIN_SHARED_FRACTION * short.steps else 0
