"""Run a study's real procedure on losses that are drawn, and not trained for."""

import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpt.study.design import Study, load_study
from gpt.study.procedure import replay
from gpt.study.trials import Outcome, Trial, Variant

BEST_RATE = 0.016


def design(effects: list[float], more: str) -> Study:
    """The baseline, and an arm for each effect. An arm's name is its number."""
    arms = ", ".join(f"{number}: {{}}" for number in range(len(effects) + 1))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "s.yaml")
        path.write_text(f"base: quickstart\nbaseline: 0\narms: {{{arms}}}\n{more}")
        return load_study(str(path), Path())


@dataclass
class Drawn:
    """A run's validation and test loss share its luck, as real ones do."""

    effects: list[float]
    noise: float
    random: np.random.Generator
    curvature: float = 0
    """The loss that a rate pays for being off by a factor of two."""
    runs: dict[Trial, Outcome] = field(default_factory=dict)

    def truth(self, variant: Variant) -> float:
        octaves = math.log2(variant.config.train.learning_rate / BEST_RATE)
        return [0, *self.effects][int(variant.arm)] + self.curvature * octaves**2

    def of(self, trial: Trial) -> Outcome:
        if trial not in self.runs:
            loss = 3 + self.truth(trial.variant) + self.noise * self.random.standard_normal()
            self.runs[trial] = Outcome("completed", loss, loss)
        return self.runs[trial]

    def can_run(self, variant: Variant) -> bool:
        return True


@dataclass
class Tally:
    false_findings: float
    """The fraction of studies that call some arm better or worse when it is not."""
    coverage: float
    found: list[float]
    """For each arm, how often it is rightly called better or worse."""
    equivalent: list[float]
    runs: float


def simulate(
    effects: list[float], more: str, studies: int, noise: float = 0.019, curvature: float = 0
) -> Tally:
    study = design(effects, more)
    random = np.random.default_rng(0)
    wrong, covered, right, equivalent, runs = [], [], [], [], []
    for _ in range(studies):
        drawn = Drawn(effects, noise, random, curvature)
        state = replay(study, study.rungs[""], drawn)
        contrasts = state.contrasts.values()
        truths = [
            sum(weight * drawn.truth(arm.tuning.best) for arm, weight in contrast.weights.items())
            for contrast in contrasts
        ]
        said = np.array([{"better": -1, "worse": 1}.get(c.verdict or "", 0) for c in contrasts])
        wrong.append(((said != 0) & (said != np.sign(truths))).any())
        right.append((said != 0) & (said == np.sign(truths)))
        equivalent.append([c.verdict == "equivalent" for c in contrasts])
        intervals = [(c.estimate.interval, t) for c, t in zip(contrasts, truths) if c.estimate]
        covered += [low <= truth <= high for (low, high), truth in intervals]
        runs.append(len(drawn.runs))
    return Tally(
        float(np.mean(wrong)),
        float(np.mean(covered)),
        np.mean(right, 0).tolist(),
        np.mean(equivalent, 0).tolist(),
        float(np.mean(runs)),
    )
