"""Replay a rung's decisions from the outcomes so far: what it needs next, and what it shows.

There is no other state, so a study that was cut off decides as an unbroken one would.
"""

import statistics
from dataclasses import dataclass

from gpt.study.design import Rung, Study
from gpt.study.statistics import Estimate, Verdict, estimate, holm, verdict
from gpt.study.trials import MOST_SKIPPED, Outcome, Outcomes, Trial
from gpt.study.tuning import Tuning, tune


@dataclass(eq=False)
class ArmState:
    """An arm as of its latest look."""

    tuning: Tuning
    trials: list[Trial]
    """Those that are tested."""
    difference: float | None = None
    found: Estimate | None = None
    p_value: float | None = None
    verdict: Verdict | None = None
    doubt: str | None = None
    """Why the figures allow no verdict."""
    is_open: bool = True
    """Whether more seeds could give it a verdict."""
    is_compared: bool = True
    """Whether it is among the comparisons that p-values are corrected for."""


def replay(study: Study, rung: Rung, outcomes: Outcomes) -> dict[str, ArmState]:
    arms = {arm: ArmState(tune(study, cells, outcomes), []) for arm, cells in rung.items()}
    baseline = arms[study.file.baseline]
    others = [standing for standing in arms.values() if standing is not baseline]
    for count in study.looks.counts:
        looking = [standing for standing in others if standing.is_open]
        for standing in [baseline, *looking]:
            standing.trials = study.trials(standing.tuning.best, count)
        for standing in looking:
            _look(study, standing, baseline, outcomes)

        # An arm that has stopped keeps its p-value, and one that has none yet counts in full.
        family = [standing for standing in others if standing.is_compared]
        plain = [s.found.p_value if s.found and not s.doubt else 1 for s in family]
        for standing, p_value in zip(family, holm(plain)):
            if standing in looking and standing.found and not standing.doubt:
                standing.p_value = p_value
                standing.verdict = verdict(standing.found, p_value, study.file.margin)
                standing.is_open = standing.verdict == "undecided"
        is_waiting = any(_is_waiting(standing, outcomes) for standing in [baseline, *looking])
        if is_waiting or not any(standing.is_open for standing in others):
            break
    baseline.is_open = any(standing.is_open for standing in others)
    if any(run.status == "diverged" for run in tested_runs(baseline, outcomes)):
        baseline.verdict = "diverged"
    return arms


def needed(arms: dict[str, ArmState]) -> list[Trial]:
    """The runs that the decisions so far call for, finished or not.

    They go seed by seed, so that a study cut short is still paired, and drift falls on all arms.
    """
    tuning = [trial for standing in arms.values() for trial in standing.tuning.trials]
    tested = [pair for s in arms.values() if s.tuning.is_done for pair in enumerate(s.trials)]
    return [*tuning, *(trial for _, trial in sorted(tested, key=lambda pair: pair[0]))]


def tested_runs(standing: ArmState, outcomes: Outcomes) -> list[Outcome]:
    is_chosen = standing.tuning.is_done
    return [outcomes.of(trial) if is_chosen else Outcome("pending") for trial in standing.trials]


def _is_waiting(standing: ArmState, outcomes: Outcomes) -> bool:
    """The other arms do not wait for one whose grid has crashed."""
    is_awaited = any(run.is_awaited for run in tested_runs(standing, outcomes))
    return is_awaited and not standing.tuning.has_crashed


def _look(study: Study, arm: ArmState, baseline: ArmState, outcomes: Outcomes) -> None:
    ours, theirs = tested_runs(arm, outcomes), tested_runs(baseline, outcomes)
    pairs = [(a, b) for a, b in zip(ours, theirs) if a.status == b.status == "completed"]
    differences = [(a.test_loss or 0) - (b.test_loss or 0) for a, b in pairs]
    arm.difference = arm.found = arm.p_value = arm.verdict = arm.doubt = None

    if any(run.status == "diverged" for run in ours):
        arm.verdict = "diverged"
    elif not all(_are_comparable(a, b, study.file.test_set) for a, b in pairs):
        arm.doubt = "not compared, as its test slice or context is not the baseline's"
    elif len(pairs) == len(ours) and not any(differences):
        arm.difference, arm.verdict = 0, "changed nothing"
    if arm.verdict or arm.doubt:
        arm.is_open = arm.is_compared = False
        return

    arm.difference = statistics.fmean(differences) if pairs else None
    if _repeats(ours) or _repeats(theirs):
        arm.doubt = "two seeds gave the very same loss, so the runs are no replicates"
        arm.is_open = False
        return
    if len(pairs) > 1:
        arm.found, arm.verdict = estimate(differences, study.looks), "undecided"
    has_failed = any(run.status in ("diverged", "crashed") for run in [*ours, *theirs])
    flaw = _flaw(arm, "its", outcomes) or _flaw(baseline, "the baseline's", outcomes)
    arm.is_open = not flaw and not has_failed
    if len(pairs) < len(ours):  # the pairs that survive are no fair sample
        arm.doubt = flaw or f"the difference rests on {len(pairs)} of {len(ours)} seeds"
    else:
        arm.doubt = flaw or ("one seed gives no verdict" if len(pairs) == 1 else None)


def _are_comparable(one: Outcome, other: Outcome, test_set: str | None) -> bool:
    return not one.report or not other.report or one.report.has_test_of(other.report, test_set)


def _repeats(runs: list[Outcome]) -> bool:
    losses = [run.test_loss for run in runs if run.status == "completed"]
    return len(set(losses)) < len(losses)


def _flaw(standing: ArmState, whose: str, outcomes: Outcomes) -> str | None:
    """What makes a comparison unfair, however many seeds it gets."""
    tuning, runs = standing.tuning, tested_runs(standing, outcomes)
    if tuning.has_crashed:
        return (
            f"no verdict, as a run of {whose} grid crashed. Run the same command again, or take a "
            "point that cannot run out of the grid"
        )
    if tuning.edges:
        return f"no verdict, as {whose} best {' and '.join(tuning.edges)} is at the grid's edge"
    if any(run.skipped_too_much for run in runs):
        return f"no verdict, as {whose} runs skipped over {MOST_SKIPPED:.0%} of their steps"
    if (
        len(
            {
                run.report.start is None
                for run in runs
                if run.report and run.report.config.train.init_from
            }
        )
        > 1
    ):
        return f"no verdict, as only some of {whose} runs recorded their starting weights"
    return None
