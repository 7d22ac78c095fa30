"""Turn a study's outcomes into its results: verdicts, speeds, notes and trends."""

import math
import statistics
from collections import Counter

from gpt.optim.schedule import Schedule
from gpt.study.contrast import ArmState, Contrast
from gpt.study.definitions import arm_settings, describe_setup
from gpt.study.design import Study
from gpt.study.procedure import RungState, replay
from gpt.study.results import ArmResult, GridPoint, Ratio, RungResult, RunResult, StudyResult, Trend
from gpt.study.side_effects import side_effects
from gpt.study.statistics import ALPHA, estimate, seeds_needed
from gpt.study.trials import Outcome, Outcomes, Trial

# A grid whose runs differ by more than this factor in FLOPs is comparing sizes, not tuning.
MAX_GRID_COST_RATIO = 1.25
SIGNS: dict[str | None, int] = {
    "better": -1,
    "worse": 1,
    "diverged": 1,
    "equivalent": 0,
    "changed nothing": 0,
}


def analyse(study: Study, outcomes: Outcomes) -> StudyResult:
    rungs = {
        name: _rung_result(study, replay(study, rung, outcomes), outcomes)
        for name, rung in study.rungs.items()
    }
    top = list(rungs.values())[-1]
    result = StudyResult(
        **dict(top),
        name=study.name,
        baseline=study.file.baseline,
        margin=study.file.margin,
        seeds={"min": study.looks.first, "max": study.looks.last},
        overrides=study.overrides,
    )
    if study.file.ladder:
        result.rungs = rungs
        compared = [arm for arm in top.arms if arm != study.file.baseline]
        result.trends = {arm: trend([r.arms[arm] for r in rungs.values()]) for arm in compared}
    return result


def trend(rungs: list[ArmResult]) -> Trend:
    """How an arm's difference changes from the rung with the least compute to the top one."""
    signs = [SIGNS.get(arm.verdict) for arm in rungs]
    if {-1, 1} <= set(signs):
        return "flips"
    *below, top = rungs
    effects = [arm for arm in below if SIGNS.get(arm.verdict)]
    if any(signs[-1] == 0 or _is_nearer_zero(top, arm) for arm in effects):
        return "fades"
    if signs[-1] and 0 in signs:
        return "appears"
    return "holds" if len(set(signs)) == 1 and None not in signs else "undecided"


def _is_nearer_zero(arm: ArmResult, other: ArmResult) -> bool:
    """An interval without a p-value comes from a doubtful comparison, and shows nothing."""
    if arm.p_value is None or not arm.interval or not other.interval:
        return False
    return max(map(abs, arm.interval)) < min(map(abs, other.interval))


def _rung_result(study: Study, state: RungState, outcomes: Outcomes) -> RungResult:
    baseline = state.arms[study.file.baseline]
    # Holm's correction need not count the arms that are already known to differ.
    compared = [contrast for contrast in state.contrasts.values() if contrast.is_compared]
    comparisons = sum(c.p_value is None or c.p_value >= ALPHA for c in compared)
    results = {}
    for name, arm in state.arms.items():
        contrast = state.contrasts.get(name)
        results[name] = _arm_result(study, arm, baseline, outcomes)
        results[name].notes += _notes_on_design(arm, baseline, contrast)
        if contrast:
            _add_contrast(results[name], contrast, study.file.margin, comparisons)
    reports = [run.report for arm in state.arms.values() for run in arm.runs if run.report]
    setup = describe_setup(
        baseline.trials[0], baseline.runs[0].report, reports, study.file.test_set
    )
    flops = Schedule.of(baseline.tuning.best.config).flops
    return RungResult(arms=results, flops=flops, setup=setup)


def _arm_result(study: Study, arm: ArmState, baseline: ArmState, outcomes: Outcomes) -> ArmResult:
    tuning = arm.tuning
    grid = []
    for variant in tuning.variants if tuning.trials else []:
        runs = [_run_result(trial, outcomes.of(trial)) for trial in study.tuning_trials(variant)]
        loss = _mean_if_complete(runs, "val_loss")
        is_chosen = variant is tuning.best and tuning.is_done
        grid.append(GridPoint(settings=variant.point, val_loss=loss, runs=runs, chosen=is_chosen))

    runs = list(map(_run_result, arm.trials, arm.runs))
    tuning_runs = [outcomes.of(trial) for trial in tuning.trials]
    schedule = Schedule.of(tuning.best.config)
    return ArmResult(
        runs=runs,
        mean=_mean_if_complete(runs, "test_loss"),
        verdict="diverged" if arm.has_diverged else None,
        notes=_notes_on_runs(arm.runs) + _notes_on_code(arm.runs + tuning_runs),
        grid=grid,
        settings=arm_settings(tuning.best, None if arm is baseline else baseline.tuning.best),
        side_effects=side_effects(tuning.best, baseline.tuning.best),
        parameters=schedule.parameters,
        tokens=schedule.tokens,
    )


def _add_contrast(result: ArmResult, contrast: Contrast, margin: float, comparisons: int) -> None:
    """Fill in how an arm differs from the baseline."""
    result.difference = contrast.difference
    result.p_value = contrast.p_value
    result.verdict = contrast.verdict
    if contrast.estimate:
        result.interval = contrast.estimate.interval
        if contrast.verdict == "undecided" and not contrast.doubt:
            result.seeds_needed = seeds_needed(contrast.estimate, margin, comparisons)
    if contrast.verdict != "diverged":
        # Times compare only between runs that ran uninterrupted under the same conditions.
        pairs = [(ours.report, theirs.report) for ours, theirs in contrast.paired_runs]
        alike = [(a, b) for a, b in pairs if a and b and a.conditions == b.conditions]
        alike = [(a, b) for a, b in alike if a.conditions]
        speeds = [a.tokens / a.train_seconds * b.train_seconds / b.tokens for a, b in alike]
        result.speed = _mean_ratio(speeds)
        result.time = _mean_ratio([a.train_seconds / b.train_seconds for a, b in alike])


def _notes_on_runs(runs: list[Outcome]) -> list[str]:
    reports = [run.report for run in runs if run.report and run.status == "completed"]
    failures = Counter(run.status for run in runs if run.status != "completed")
    failures.update("ended worse than guessing" for r in reports if r.is_worse_than_guessing)
    notes = [f"{count} of {len(runs)} runs {status}" for status, count in failures.items()]
    skipping = [report for report in reports if report.skipped_steps]
    if skipping:
        worst = max(skipping, key=lambda report: report.skipped_steps)
        notes.append(
            f"{len(skipping)} of {len(runs)} runs skipped steps, up to {worst.skipped_steps:,} of "
            f"{worst.steps:,}, as their gradients were not finite"
        )
    return notes


def _notes_on_code(runs: list[Outcome]) -> list[str]:
    changed = [run.changed_files for run in runs if run.changed_files]
    if not changed:
        return []
    return [
        f"{len(changed)} of {len(runs)} runs trained, wholly or in part, before an accepted "
        f"change to the code, in {', '.join(sorted(set().union(*changed)))}"
    ]


def _notes_on_design(arm: ArmState, baseline: ArmState, contrast: Contrast | None) -> list[str]:
    tuning = arm.tuning
    notes = [f"{key} changed nothing in its grid" for key in tuning.keys_without_effect]
    if contrast and contrast.doubt:
        notes.append(contrast.doubt)
    if tuning.best.warning:
        notes.append(tuning.best.warning)
    if contrast and contrast.verdict == "changed nothing":
        notes.append("its settings changed nothing: every test loss is the baseline's, bit for bit")
    costs = [Schedule.of(variant.config).flops for variant in tuning.variants]
    if max(costs) > MAX_GRID_COST_RATIO * min(costs):
        notes.append("its grid spans sizes or budgets, of which one is shown. Use a `ladder`")
    elif tuning.edges:
        notes.append("to tune it, list further values or raise grid_extensions")
    if tuning.best.spec.start != baseline.tuning.best.spec.start:
        notes.append("it starts from other weights, and more seeds do not average out their luck")
    return notes


def _run_result(trial: Trial, outcome: Outcome) -> RunResult:
    return RunResult(
        seed=trial.seed,
        status=outcome.status,
        test_loss=outcome.test_loss,
        val_loss=outcome.val_loss,
        folder=str(trial.folder.path.relative_to(trial.out)),
        skipped_steps=outcome.report.skipped_steps if outcome.report else None,
        train_seconds=outcome.report.train_seconds if outcome.report else None,
    )


def _mean_if_complete(runs: list[RunResult], key: str) -> float | None:
    values = [getattr(run, key) for run in runs if run.status == "completed"]
    return statistics.fmean(values) if len(values) == len(runs) and None not in values else None


def _mean_ratio(ratios: list[float]) -> Ratio | None:
    """The geometric mean, with its interval."""
    if len(ratios) < 2:
        return None
    logs = estimate([math.log(ratio) for ratio in ratios])
    low, high = map(math.exp, logs.interval)
    return Ratio(value=math.exp(logs.mean), interval=(low, high), pairs=len(ratios))
