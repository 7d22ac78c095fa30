"""What a study still has to do, how long that takes, and what it could find."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise, starmap
from typing import NamedTuple

from gpt import console, files
from gpt.errors import UserError
from gpt.optim.schedule import Schedule
from gpt.study.procedure import ArmState, replay
from gpt.study.trial_store import TrialStore
from gpt.study.trials import Trial, Variant
from gpt.study.trunks import differ_in_budget
from gpt.study.tuning import most_new_points
from gpt.training.dry_run import describe_disk
from gpt.training.forecast import Forecast, Machine, cost_fields
from gpt.training.preflight import lacks_its_gpu

FEWEST_PAIRS = 3  # from which a measured deviation is better than an assumed one


class Task(NamedTuple):
    cell: Variant
    steps: int
    stage: tuple[str, int]
    """Runs of one stage can go side by side, and the next stage waits for them."""
    is_sure: bool
    shared: int = 0
    """Steps that a lower rung trains for it, if that runs the same point and seed."""
    checkpoints: int = 0
    """Those that it has on the disk already."""


@dataclass
class Work:
    store: TrialStore
    rungs: dict[str, dict[str, ArmState]]
    tasks: list[Task] = field(default_factory=list)
    finished: int = 0

    @classmethod
    def of(cls, store: TrialStore) -> "Work":
        study = store.study
        work = cls(store, {n: replay(study, rung, store) for n, rung in study.rungs.items()})
        for arms in work.rungs.values():
            for standing in arms.values():
                work._add_arm(standing)
        return work

    @property
    def least_and_most(self) -> list[list[Task]]:
        def shortened(task: Task) -> Task:
            return task._replace(steps=task.steps - task.shared)

        def is_shared(task: Task) -> bool:
            return task.is_sure and (task.stage[0] == "grid" or not task.cell.tuned)

        least = [shortened(task) for task in self.tasks if task.is_sure]
        return [least, [shortened(task) if is_shared(task) else task for task in self.tasks]]

    def disk_needed(self, parallel: int) -> int:
        """The most bytes. A run needs room for one more checkpoint only while it is going."""
        lasting, passing = 0, []
        for task in self.least_and_most[-1]:
            keep_steps = self.store.trunks.kept_steps(task.cell)
            plan = Schedule.of(task.cell.config)
            plan = replace(plan, train=plan.train.model_copy(update={"keep_steps": keep_steps}))
            first_step = plan.steps - task.steps
            at_the_end = plan.disk_needed(first_step, kept=task.checkpoints + 1)
            lasting += at_the_end
            passing.append(plan.disk_needed(first_step, kept=task.checkpoints) - at_the_end)
        return lasting + sum(sorted(passing)[-parallel:])

    def summary(self) -> str:
        total = _span([self.finished + len(tasks) for tasks in self.least_and_most])
        return f"{total} runs, of which {self.finished:,} are finished"

    def _add_arm(self, standing: ArmState) -> None:
        study, tuning = self.store.study, standing.tuning
        steps = Schedule.of(tuning.best.config).steps
        shared = self.store.trunks.shared_steps(tuning.best)
        for trial in tuning.trials:
            self._add(trial, ("grid", 0), is_sure=True)
        for number, points in enumerate(most_new_points(tuning.cells, tuning.extensions_left), 1):
            task = Task(tuning.best, steps, ("grid", number), is_sure=False)
            self.tasks += [task] * points * study.file.grid_seeds

        count = study.looks.last if standing.is_open else len(standing.trials)
        for number, trial in enumerate(study.trials(tuning.best, count), 1):
            stage, is_sure = ("look", max(number, study.looks.first)), trial in standing.trials
            if tuning.is_done:
                self._add(trial, stage, is_sure)
            else:  # the best point so far stands in for the one that will be chosen
                self.tasks.append(Task(tuning.best, steps, stage, is_sure, shared))

    def _add(self, trial: Trial, stage: tuple[str, int], is_sure: bool) -> None:
        if self.store.of(trial).is_awaited:
            steps = self.store.preflight(trial.cell).steps_left(trial.folder)
            trunks = self.store.trunks
            checkpoints = len(trial.folder.checkpoints())
            can_share = not checkpoints and trunks.twins(trial)
            shared = trunks.shared_steps(trial.cell) if can_share else 0
            self.tasks.append(Task(trial.cell, steps or 0, stage, is_sure, shared, checkpoints))
        else:
            self.finished += 1


def check_room(store: TrialStore, parallel: int) -> None:
    """A dry run that lacks the study's GPUs is about another machine, and so about another disk."""
    study = store.study
    if any(lacks_its_gpu(cell.config) for cell in study.cells):
        return
    needed, free = Work.of(store).disk_needed(parallel), files.free_space(study.out)
    if needed > free:
        raise UserError(
            f"The disk of {study.out} has {console.size(free)} free, and the study needs up to "
            f"{console.size(needed)}. Make room, lower train.keep_checkpoints, plan fewer runs, or "
            "choose another --out."
        )


def describe_study(store: TrialStore, parallel: int, price: float | None) -> dict[str, str]:
    study, work = store.study, Work.of(store)
    plan = functools.cache(lambda cell: Schedule.of(cell.config))
    tokens = [sum(t.steps * plan(t.cell).tokens_per_step for t in ts) for ts in work.least_and_most]
    fields = {
        "Arms": ", ".join(next(iter(study.rungs.values()))),
        **({"Rungs": ", ".join(study.rungs)} if study.file.ladder else {}),
        "Runs": f"{_span([*map(len, work.least_and_most)])} to do, {work.finished:,} finished",
        "Tokens": _span(tokens),
        "Disk": "at most " + describe_disk(work.disk_needed(parallel), study.out),
    }
    if extra := sum(not task.is_sure for task in work.tasks if task.stage[0] == "grid"):
        limit = study.file.grid_extensions
        fields["Grids"] = f"each may be extended {limit} × at its edges: {extra:,} of those runs"
    if work.tasks:
        fields |= _trunks(work) | _time(work, parallel, price)
    for rung, arms in work.rungs.items():
        fields[f"Detects at {rung}" if rung else "Detects"] = _detects(store, arms)
    if unchecked := dict.fromkeys(u for p in store.preflights.values() for u in p.unchecked):
        fields["Not checked"] = "; ".join(unchecked)
    return fields


def _trunks(work: Work) -> dict[str, str]:
    study = work.store.study
    baselines = [rung[study.file.baseline][0] for rung in study.rungs.values()]
    if any(map(work.store.trunks.shared_steps, baselines)):
        return {"Trunks": "each rung branches from the one below, where their schedules part"}
    if any(starmap(differ_in_budget, pairwise(baselines))):
        return {"Trunks": "rungs could share steps, with warmup_hold_decay and train.warmup_steps"}
    return {}


def _time(work: Work, parallel: int, price: float | None) -> dict[str, str]:
    ranks, configs = work.store.ranks, [cell.config for cell in work.store.study.cells]
    machines = [Machine.of(config, parallel * ranks) for config in configs]
    machine = next((machine for machine in machines if machine.gpu), machines[0])

    def describe(parallel: int, ranks: int) -> tuple[list[float], dict[str, str]]:
        threads = max(1, machine.count // (parallel * ranks))
        forecast = functools.cache(
            lambda c, steps: machine.forecast(c.config, steps, ranks, threads)
        )
        times = [[(t.stage, forecast(t.cell, t.steps)) for t in ts] for ts in work.least_and_most]
        crowding = max(1, parallel * ranks / machine.count)
        seconds = [crowding * _side_by_side(some, parallel) for some in times]
        basis = "; in part ".join(dict.fromkeys(time.basis for _, time in times[-1]))
        where = machine.describe(ranks, threads) + f", {parallel} at a time" * (parallel > 1)
        gpus = parallel * ranks if machine.gpu else 1
        return seconds, cost_fields(seconds, where, basis, gpus, price)

    most = machine.count if machine.gpu else 1
    fitting = [n for n in range(1, most + 1) if not any(c.train.batch_size % n for c in configs)]
    shares = [(max(1, min(machine.count // n, len(work.tasks))), n) for n in fitting]
    best = min(shares, key=lambda share: sum(describe(*share)[0]))
    advice = "--parallel {} --nproc-per-node {}".format(*best)
    if best == (parallel, ranks):
        return describe(*best)[1] | {"Recommended": f"{advice}, as given"}
    figures = "; ".join(text.partition(" on ")[0] for text in describe(*best)[1].values())
    return describe(parallel, ranks)[1] | {"Recommended": f"{advice}: {figures}"}


def _side_by_side(runs: list[tuple[tuple[str, int], Forecast]], parallel: int) -> float:
    places: dict[tuple[str, int], list[float]] = defaultdict(lambda: [0.0] * parallel)
    for stage, time in sorted(runs, key=lambda run: -run[1].seconds):
        places[stage].sort()
        places[stage][0] += time.seconds
    return sum(map(max, places.values()))


def _detects(store: TrialStore, arms: dict[str, ArmState]) -> str:
    study = store.study
    if study.looks.last == 1 or len(arms) == 1:
        return "nothing, as a verdict needs two arms and two seeds"
    found = [s.found for s in arms.values() if s.found and s.found.count >= FEWEST_PAIRS]
    if found:
        deviation = max(estimate.deviation for estimate in found)
        noise = f"the largest measured deviation of an arm's differences, {deviation:.2g}"
    else:
        deviation = 2**0.5 * study.file.noise
        noise = f"an assumed deviation of {study.file.noise} between seeds and no help from pairing"
    least = deviation * study.looks.detectable(len(arms) - 1)
    return f"a difference of {least:.2g} four times in five, at {noise}"


def _span(counts: list[int]) -> str:
    return " to ".join(f"{count:,}" for count in dict.fromkeys(counts))
