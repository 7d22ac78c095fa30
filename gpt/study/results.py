"""What a study's run folders show. This is study.json."""

import math
import statistics
from collections import Counter
from typing import Any

from pydantic import BaseModel

from gpt.records.report import RunReport
from gpt.study.design import Cell, Study, Trial
from gpt.study.statistics import Estimate, Verdict, estimate, holm, seeds_needed, verdict

FORMAT_VERSION = 1


class RunResult(BaseModel):
    seed: int
    status: str
    """A report's status, or else crashed or pending."""
    test_loss: float | None
    val_loss: float | None
    folder: str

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


class StudyResult(BaseModel):
    format: int = FORMAT_VERSION
    name: str
    baseline: str
    margin: float
    arms: dict[str, ArmResult]

    @property
    def is_finished(self) -> bool:
        lists = [arm.runs for arm in self.arms.values()]
        lists += [point.runs for arm in self.arms.values() for point in arm.grid]
        return all(run.is_finished for runs in lists for run in runs)


def best_cell(study: Study, arm: str, crashed: set[str]) -> Cell:
    """The fewest runs that failed, and then the lowest validation loss. Never the test loss."""

    def score(cell: Cell) -> tuple[int, float]:
        runs = [_run(trial, crashed) for trial in study.trials(cell, grid_only=True)]
        losses = [r.val_loss for r in runs if r.status == "completed" and r.val_loss is not None]
        return -len(losses), sum(losses)

    return min(study.arms[arm], key=score)


def analyse(study: Study, crashed: set[str]) -> StudyResult:
    """`crashed` holds the names of the trials whose process failed."""
    cells = {arm: best_cell(study, arm, crashed) for arm in study.arms}
    arms = {arm: _describe(study, cell, crashed) for arm, cell in cells.items()}
    baseline, margin = study.file.baseline, study.file.margin

    estimates: dict[str, Estimate] = {}
    for arm in (arm for arm in arms if arm != baseline):
        trials = zip(study.trials(cells[arm]), study.trials(cells[baseline]))
        reports = [(ours.folder.report(), theirs.folder.report()) for ours, theirs in trials]
        pairs = [(a, b) for a, b in reports if a and b and a.status == b.status == "completed"]
        if found := _compare(arms[arm], pairs):
            estimates[arm] = found

    for (arm, found), p in zip(estimates.items(), holm([e.p_value for e in estimates.values()])):
        result = arms[arm]
        result.interval, result.p_value, result.verdict = found.interval, p, "undecided"
        if found.count == len(result.runs):  # the pairs that survive are no fair sample
            result.verdict = verdict(found, p, margin)
            if result.verdict == "undecided":
                result.seeds_needed = seeds_needed(found, margin, len(estimates))
    return StudyResult(name=study.name, baseline=baseline, margin=margin, arms=arms)


def _run(trial: Trial, crashed: set[str]) -> RunResult:
    report = trial.folder.report()
    return RunResult(
        seed=trial.seed,
        status="crashed" if trial.name in crashed else report.status if report else "pending",
        test_loss=report.test_loss if report else None,
        val_loss=report.val_loss if report else None,
        folder=str(trial.folder.path.relative_to(trial.out)),
    )


def _mean_of_all(runs: list[RunResult], key: str) -> float | None:
    values = [getattr(run, key) for run in runs if run.status == "completed"]
    return statistics.fmean(values) if len(values) == len(runs) and None not in values else None


def _describe(study: Study, chosen: Cell, crashed: set[str]) -> ArmResult:
    def point(cell: Cell) -> GridPoint:
        runs = [_run(trial, crashed) for trial in study.trials(cell, grid_only=True)]
        loss = _mean_of_all(runs, "val_loss")
        return GridPoint(settings=cell.tuned, val_loss=loss, runs=runs, chosen=cell is chosen)

    runs = [_run(trial, crashed) for trial in study.trials(chosen)]
    failures = Counter(run.status for run in runs if run.status != "completed")
    reports = filter(None, (trial.folder.report() for trial in study.trials(chosen)))
    failures.update("ended worse than guessing" for r in reports if r.is_worse_than_guessing)
    return ArmResult(
        runs=runs,
        mean=_mean_of_all(runs, "test_loss"),
        verdict="diverged" if failures["diverged"] else None,
        notes=[f"{count} of {len(runs)} runs {status}" for status, count in failures.items()],
        grid=[point(cell) for cell in study.arms[chosen.arm] if cell.tuned],
    )


def _compare(arm: ArmResult, pairs: list[tuple[RunReport, RunReport]]) -> Estimate | None:
    if arm.verdict == "diverged" or not pairs:
        return None
    alike = [(a, b) for a, b in pairs if a.conditions and a.conditions == b.conditions]
    arm.time = _ratio([a.train_seconds / b.train_seconds for a, b in alike])
    arm.speed = _ratio([a.tokens / a.train_seconds * b.train_seconds / b.tokens for a, b in alike])
    if any(not a.has_test_of(b) for a, b in pairs):
        arm.notes.append("not compared, as its test slice or context is not the baseline's")
        return None

    differences = [(a.test_loss or 0) - (b.test_loss or 0) for a, b in pairs]
    arm.difference = statistics.fmean(differences)
    if len(pairs) < len(arm.runs):
        arm.notes.append(f"the difference rests on {len(pairs)} of {len(arm.runs)} seeds")
    if len(pairs) == 1:
        arm.notes.append("one seed gives no verdict")
        return None
    return estimate(differences)


def _ratio(ratios: list[float]) -> Ratio | None:
    if len(ratios) < 2:
        return None
    found = estimate([math.log(ratio) for ratio in ratios])
    low, high = map(math.exp, found.interval)
    return Ratio(value=math.exp(found.mean), interval=(low, high), pairs=len(ratios))
