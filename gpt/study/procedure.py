"""Replay a rung's decisions from the outcomes so far, to see what it shows and needs next.

There is no other state, so a study that was interrupted decides as an uninterrupted one would.
"""

from dataclasses import dataclass

from gpt.study.contrast import ArmState, Contrast, judge
from gpt.study.design import Rung, Study
from gpt.study.trials import Outcome, Outcomes, Trial
from gpt.study.tuning import tune


@dataclass
class RungState:
    arms: dict[str, ArmState]
    contrasts: dict[str, Contrast]

    def open_arms(self) -> set[ArmState]:
        """The arms that get another seed if the study goes on."""
        return {arm for c in self.contrasts.values() if c.is_open for arm in c.weights}

    def needed_trials(self) -> list[Trial]:
        """The runs that the decisions so far call for, finished or not.

        They go seed by seed, so that an interrupted study is still paired, and a change in the
        machine's speed affects all arms.
        """
        arms = self.arms.values()
        tuning = [trial for arm in arms for trial in arm.tuning.trials]
        tested = [pair for arm in arms if arm.tuning.is_done for pair in enumerate(arm.trials)]
        tested.sort(key=lambda pair: pair[0])
        return tuning + [trial for _, trial in tested]


def replay(study: Study, rung: Rung, outcomes: Outcomes) -> RungState:
    arms = {
        name: ArmState(tune(study, variants, outcomes), is_baseline=name == study.file.baseline)
        for name, variants in rung.items()
    }
    baseline = arms[study.file.baseline]
    contrasts = {
        name: Contrast({arm: 1, baseline: -1}) for name, arm in arms.items() if arm is not baseline
    }
    state = RungState(arms, contrasts)

    active = list(arms.values())
    for count in study.looks.counts:
        for arm in active:
            arm.trials = study.trials(arm.tuning.best, count)
            arm.runs = [
                outcomes.of(trial) if arm.tuning.is_done else Outcome("pending")
                for trial in arm.trials
            ]
        for contrast in contrasts.values():
            if contrast.is_open:
                contrast.measure(study.looks, study.file.test_set)
        judge(list(contrasts.values()), study.file.margin)
        still_open = state.open_arms()
        if not still_open or any(map(_is_waiting, active)):
            break
        active = [arm for arm in arms.values() if arm in still_open]
    return state


def _is_waiting(arm: ArmState) -> bool:
    """The other arms do not wait for one whose grid has crashed."""
    return any(run.is_awaited for run in arm.runs) and not arm.tuning.has_crashed
