"""From where a study stands to its results."""

import math
import statistics
from collections import Counter

from gpt.optim.schedule import Schedule
from gpt.study.definitions import arm_settings, describe_setup
from gpt.study.design import Study
from gpt.study.procedure import ArmState, replay, tested_runs
from gpt.study.results import ArmResult, GridPoint, Ratio, RungResult, RunResult, StudyResult
from gpt.study.sequential import ALPHA
from gpt.study.side_effects import side_effects
from gpt.study.statistics import estimate, seeds_needed
from gpt.study.trend import trend
from gpt.study.trials import Outcome, Outcomes, Trial, Variant
from gpt.study.tuning import changes_the_size


def analyse(study: Study, outcomes: Outcomes) -> StudyResult:
    rungs = {
        name: _rung(study, replay(study, rung, outcomes), outcomes)
        for name, rung in study.rungs.items()
    }
    top, has_ladder = [*rungs.values()][-1], bool(study.file.ladder)
    compared = [arm for arm in top.arms if arm != study.file.baseline and has_ladder]
    return StudyResult(
        **dict(top),
        name=study.name,
        baseline=study.file.baseline,
        margin=study.file.margin,
        seeds={"min": study.looks.first, "max": study.looks.last},
        rungs=rungs if has_ladder else {},
        trends={arm: trend([rung.arms[arm] for rung in rungs.values()]) for arm in compared},
        overrides=study.overrides,
    )


def _rung(study: Study, arms: dict[str, ArmState], outcomes: Outcomes) -> RungResult:
    baseline = arms[study.file.baseline]
    # Holm's correction has no need to count the arms that are known to differ.
    contenders = [s for s in arms.values() if s.is_compared and s is not baseline]
    comparisons = sum(s.p_value is None or s.p_value >= ALPHA for s in contenders)
    results = {}
    for name, standing in arms.items():
        results[name] = result = _arm(study, standing, baseline, outcomes)
        if standing.verdict == "undecided" and standing.found and not standing.doubt:
            result.seeds_needed = seeds_needed(standing.found, study.file.margin, comparisons)
    reports = [run.report for s in arms.values() for run in tested_runs(s, outcomes) if run.report]
    return RungResult(
        arms=results,
        flops=Schedule.of(baseline.tuning.best.config).flops,
        setup=describe_setup(
            baseline.trials[0],
            tested_runs(baseline, outcomes)[0].report,
            reports,
            study.file.test_set,
        ),
    )


def _arm(study: Study, arm: ArmState, baseline: ArmState, outcomes: Outcomes) -> ArmResult:
    def point(cell: Variant) -> GridPoint:
        runs = [_run(trial, outcomes.of(trial)) for trial in study.tuning_trials(cell)]
        is_chosen = cell is arm.tuning.best and arm.tuning.is_done
        loss = _mean_of_all(runs, "val_loss")
        return GridPoint(settings=cell.point, val_loss=loss, runs=runs, chosen=is_chosen)

    ours, theirs = tested_runs(arm, outcomes), tested_runs(baseline, outcomes)
    runs, plan = list(map(_run, arm.trials, ours)), Schedule.of(arm.tuning.best.config)
    pairs = [
        (a.report, b.report) for a, b in zip(ours, theirs) if a.status == b.status == "completed"
    ]
    tuning = list(map(outcomes.of, arm.tuning.trials))
    alike = [(a, b) for a, b in pairs if a and b and a.conditions and a.conditions == b.conditions]
    alike = [] if arm is baseline or arm.verdict == "diverged" else alike
    return ArmResult(
        runs=runs,
        mean=_mean_of_all(runs, "test_loss"),
        difference=arm.difference,
        interval=arm.found.interval if arm.found else None,
        p_value=arm.p_value,
        verdict=arm.verdict,
        speed=_ratio([a.tokens / a.train_seconds * b.train_seconds / b.tokens for a, b in alike]),
        time=_ratio([a.train_seconds / b.train_seconds for a, b in alike]),
        notes=[
            *_notes_on_runs(ours),
            *_notes_on_code([*ours, *tuning]),
            *_notes_on_design(arm, baseline),
        ],
        grid=[point(cell) for cell in arm.tuning.cells if arm.tuning.trials],
        settings=arm_settings(arm.tuning.best, None if arm is baseline else baseline.tuning.best),
        side_effects=side_effects(arm.tuning.best, baseline.tuning.best),
        parameters=plan.parameters,
        tokens=plan.tokens,
    )


def _notes_on_runs(runs: list[Outcome]) -> list[str]:
    reports = [run.report for run in runs if run.report and run.status == "completed"]
    failures = Counter(run.status for run in runs if run.status != "completed")
    failures.update("ended worse than guessing" for r in reports if r.is_worse_than_guessing)
    notes = [f"{count} of {len(runs)} runs {status}" for status, count in failures.items()]
    if skipping := [report for report in reports if report.skipped_steps]:
        worst = max(skipping, key=lambda report: report.skipped_steps)
        notes.append(
            f"{len(skipping)} of {len(runs)} runs skipped steps, up to {worst.skipped_steps:,} of "
            f"{worst.steps:,}, as their gradients were not finite"
        )
    return notes


def _notes_on_code(runs: list[Outcome]) -> list[str]:
    changed = []
    for run in runs:
        midway = (
            [n for change in run.report.code_changes for n in change.names] if run.report else []
        )
        changed.append({*run.changed_since, *midway})
    if not any(changed):
        return []
    return [
        f"{sum(map(bool, changed))} of {len(runs)} runs trained, wholly or in part, before an "
        f"accepted change to the code, in {', '.join(sorted(set().union(*changed)))}"
    ]


def _notes_on_design(arm: ArmState, baseline: ArmState) -> list[str]:
    notes = [f"{key} changed nothing in its grid" for key in arm.tuning.idle]
    notes += filter(None, [arm.doubt, arm.tuning.best.remark])
    if arm.verdict == "changed nothing":
        notes.append("its settings changed nothing: every test loss is the baseline's, bit for bit")
    if changes_the_size(arm.tuning.cells):
        notes.append("its grid spans sizes or budgets, of which one is shown. Use a `ladder`")
    elif arm.tuning.edges:
        notes.append("to tune it, list further values or raise grid_extensions")
    ours, theirs = (standing.tuning.best.recipe.start for standing in (arm, baseline))
    if ours != theirs:
        notes.append("it starts from other weights, whose own luck the seeds do not average out")
    return notes


def _run(trial: Trial, outcome: Outcome) -> RunResult:
    return RunResult(
        seed=trial.seed,
        status=outcome.status,
        test_loss=outcome.test_loss,
        val_loss=outcome.val_loss,
        folder=str(trial.folder.path.relative_to(trial.out)),
        skipped_steps=outcome.report.skipped_steps if outcome.report else None,
        train_seconds=outcome.report.train_seconds if outcome.report else None,
    )


def _mean_of_all(runs: list[RunResult], key: str) -> float | None:
    values = [getattr(run, key) for run in runs if run.status == "completed"]
    return statistics.fmean(values) if len(values) == len(runs) and None not in values else None


def _ratio(ratios: list[float]) -> Ratio | None:
    if len(ratios) < 2:
        return None
    found = estimate([math.log(ratio) for ratio in ratios])
    low, high = map(math.exp, found.interval)
    return Ratio(value=math.exp(found.mean), interval=(low, high), pairs=len(ratios))
