"""A contrast is a weighted sum of arms' test losses. It gets a difference, interval and verdict."""

import statistics
from dataclasses import dataclass, field

from gpt.study.statistics import Estimate, InterimAnalyses, Verdict, estimate, holm, verdict
from gpt.study.trials import MAX_SKIPPED_FRACTION, Outcome, Trial
from gpt.study.tuning import Tuning


@dataclass(eq=False)
class ArmState:
    """An arm's tuning, and the tested seeds that the study has asked of it so far."""

    tuning: Tuning
    is_baseline: bool
    trials: list[Trial] = field(default_factory=list)
    runs: list[Outcome] = field(default_factory=list)
    """One for each trial. All are pending until tuning has chosen a point."""

    @property
    def has_diverged(self) -> bool:
        return any(run.status == "diverged" for run in self.runs)

    @property
    def has_repeated_loss(self) -> bool:
        losses = [run.test_loss for run in self.runs if run.status == "completed"]
        return len(set(losses)) < len(losses)

    def unfairness(self) -> str | None:
        """What makes any comparison with this arm unfair, however many seeds it gets."""
        whose = "the baseline's" if self.is_baseline else "its"
        if self.tuning.has_crashed:
            return (
                f"no verdict, as a run of {whose} grid crashed. Run the same command again. If a "
                "point can never run, remove it from the grid"
            )
        if self.tuning.edges:
            keys = " and ".join(self.tuning.edges)
            return f"no verdict, as {whose} best {keys} is at the grid's edge"
        if any(run.skipped_too_much for run in self.runs):
            limit = f"{MAX_SKIPPED_FRACTION:.0%}"
            return f"no verdict, as {whose} runs skipped over {limit} of their steps"
        reports = [run.report for run in self.runs if run.report]
        recorded = {report.start is not None for report in reports if report.config.train.init_from}
        if len(recorded) > 1:
            return f"no verdict, as only some of {whose} runs recorded their starting weights"
        return None


@dataclass(eq=False)
class Contrast:
    """An arm minus the baseline, for example, has the weights {arm: 1, baseline: -1}."""

    weights: dict[ArmState, float]
    paired_runs: list[tuple[Outcome, ...]] = field(default_factory=list)
    """For each seed that all the arms completed, their runs, in the order of `weights`."""
    difference: float | None = None
    estimate: Estimate | None = None
    p_value: float | None = None
    """After Holm's correction."""
    verdict: Verdict | None = None
    doubt: str | None = None
    """Why the figures allow no verdict."""
    is_open: bool = True
    """Whether more seeds could give it a verdict."""
    is_compared: bool = True
    """Whether it counts among the comparisons that p-values are corrected for."""

    def measure(self, looks: InterimAnalyses, test_set: str | None) -> None:
        """Estimate the difference from the arms' runs so far. `judge` then gives the verdict."""
        arms = list(self.weights)
        by_seed = list(zip(*(arm.runs for arm in arms)))
        self.paired_runs = [runs for runs in by_seed if all(r.status == "completed" for r in runs)]
        differences = [self._weighted_sum(runs) for runs in self.paired_runs]
        is_complete = len(differences) == len(by_seed)
        self.difference = self.estimate = self.p_value = self.verdict = self.doubt = None

        if any(arm.has_diverged and not arm.is_baseline for arm in arms):
            self.verdict = "diverged"
        elif not all(_had_same_test(runs, test_set) for runs in self.paired_runs):
            self.doubt = "not compared, as its test slice or context is not the baseline's"
        elif is_complete and not any(differences):
            self.difference = 0
            self.verdict = "changed nothing"
        if self.verdict or self.doubt:
            self.is_open = self.is_compared = False
            return

        self.difference = statistics.fmean(differences) if differences else None
        if any(arm.has_repeated_loss for arm in arms):
            self.doubt = "two seeds gave the very same loss, so the runs are no replicates"
            self.is_open = False
            return
        if len(differences) > 1:
            self.estimate = estimate(differences, looks)
            self.verdict = "undecided"
        for arm in arms:
            self.doubt = self.doubt or arm.unfairness()
        has_failed = any(run.status in ("diverged", "crashed") for arm in arms for run in arm.runs)
        self.is_open = not self.doubt and not has_failed
        if not self.doubt and not is_complete:  # the seeds that survive are not a fair sample
            self.doubt = f"the difference rests on {len(differences)} of {len(by_seed)} seeds"
        if not self.doubt and len(differences) == 1:
            self.doubt = "one seed gives no verdict"

    def _weighted_sum(self, runs: tuple[Outcome, ...]) -> float:
        weights = self.weights.values()
        return sum(weight * (run.test_loss or 0) for weight, run in zip(weights, runs))


def judge(contrasts: list[Contrast], margin: float) -> None:
    """Give the open contrasts their corrected p-values and verdicts."""
    family = [contrast for contrast in contrasts if contrast.is_compared]
    # One that has stopped enters with its last p-value, and one that has none enters with 1.
    p_values = [c.estimate.p_value if c.estimate and not c.doubt else 1 for c in family]
    for contrast, p_value in zip(family, holm(p_values)):
        if contrast.is_open and contrast.estimate and not contrast.doubt:
            contrast.p_value = p_value
            contrast.verdict = verdict(contrast.estimate, p_value, margin)
            contrast.is_open = contrast.verdict == "undecided"


def _had_same_test(runs: tuple[Outcome, ...], test_set: str | None) -> bool:
    reports = [run.report for run in runs if run.report]
    return all(reports[0].has_test_of(other, test_set) for other in reports[1:])
