"""What a study still has to do, how long that takes, and what it could detect."""

import functools
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from gpt import console, files
from gpt.errors import UserError
from gpt.optim.schedule import Schedule
from gpt.study.contrast import ArmState
from gpt.study.design import Study
from gpt.study.procedure import RungState, replay
from gpt.study.trial_store import TrialStore
from gpt.study.trials import Trial, Variant
from gpt.study.trunks import differ_only_in_budget
from gpt.study.tuning import most_new_points
from gpt.training.dry_run import describe_disk
from gpt.training.forecast import Machine, cost_fields
from gpt.training.preflight import lacks_its_gpu

MIN_PAIRS = 3  # with fewer, the assumed deviation is better than a measured one

Stage = tuple[str, int]
"""The runs of one stage can go in parallel, and the next stage waits for them."""


class Task(NamedTuple):
    """A run that is still to do, or may be."""

    variant: Variant
    steps: int
    stage: Stage
    is_certain: bool
    shared_steps: int = 0
    """Steps that a lower rung trains for it, if that rung runs the same point and seed."""
    checkpoints: int = 0
    """How many it has on disk already."""


class RemainingWork:
    def __init__(self, store: TrialStore) -> None:
        self.store = store
        self.study = store.study
        self.rungs = {name: replay(self.study, r, store) for name, r in self.study.rungs.items()}
        self.tasks: list[Task] = []
        self.finished = 0
        for rung in self.rungs.values():
            for arm in rung.arms.values():
                self._add_arm(arm, is_open=arm in rung.open_arms())

        self.best_case: list[Task] = []
        self.worst_case: list[Task] = []
        for task in self.tasks:
            shortened = task._replace(steps=task.steps - task.shared_steps)
            if task.is_certain:
                self.best_case.append(shortened)
            # A tuned arm's tested runs share no steps if the lower rung chooses another point.
            surely_shares = task.is_certain and (task.stage[0] == "grid" or not task.variant.tuned)
            self.worst_case.append(shortened if surely_shares else task)
        self.cases = (self.best_case, self.worst_case)

    def summary(self) -> str:
        total = _span([self.finished + len(tasks) for tasks in self.cases])
        return f"{total} runs, of which {self.finished:,} are finished"

    def disk_needed(self, parallel: int) -> int:
        """In bytes, at most. A run needs room for one extra checkpoint only while it is going."""
        permanent = 0
        temporary = []
        for task in self.worst_case:
            keep_steps = self.store.trunks.kept_steps(task.variant)
            schedule = Schedule.of(task.variant.config)
            train = schedule.train.model_copy(update={"keep_steps": keep_steps})
            schedule = replace(schedule, train=train)
            first_step = schedule.steps - task.steps
            at_the_end = schedule.disk_needed(first_step, kept=task.checkpoints + 1)
            permanent += at_the_end
            temporary.append(schedule.disk_needed(first_step, kept=task.checkpoints) - at_the_end)
        return permanent + sum(sorted(temporary)[-parallel:])

    def check_disk(self, parallel: int) -> None:
        if any(lacks_its_gpu(variant.config) for variant in self.study.variants):
            return  # this is a dry run for another machine, which has another disk
        needed = self.disk_needed(parallel)
        free = files.free_space(self.study.out)
        if needed > free:
            raise UserError(
                f"The disk of {self.study.out} has {console.size(free)} free, and the study needs "
                f"up to {console.size(needed)}. Make room, lower train.keep_checkpoints, plan "
                "fewer runs, or choose another --out."
            )

    def _add_arm(self, arm: ArmState, is_open: bool) -> None:
        study, tuning = self.study, arm.tuning
        steps = Schedule.of(tuning.best.config).steps
        for trial in tuning.trials:
            self._add_trial(trial, ("grid", 0), is_certain=True)
        extensions = most_new_points(tuning.variants, tuning.extensions_left)
        for number, points in enumerate(extensions, 1):
            task = Task(tuning.best, steps, ("grid", number), is_certain=False)
            self.tasks += [task] * points * study.file.grid_seeds

        most_seeds = study.looks.last if is_open else len(arm.trials)
        for number, trial in enumerate(study.trials(tuning.best, most_seeds), 1):
            stage = ("look", max(number, study.looks.first))
            is_certain = trial in arm.trials
            if tuning.is_done:
                self._add_trial(trial, stage, is_certain)
            else:  # the best point so far stands in for the one that will be chosen
                shared = self.store.trunks.shared_steps(tuning.best)
                self.tasks.append(Task(tuning.best, steps, stage, is_certain, shared))

    def _add_trial(self, trial: Trial, stage: Stage, is_certain: bool) -> None:
        if not self.store.of(trial).is_awaited:
            self.finished += 1
            return
        steps = self.store.preflight(trial.variant).steps_left(trial.folder) or 0
        checkpoints = len(trial.folder.checkpoints())
        can_branch = not checkpoints and self.store.trunks.lower_trials(trial)
        shared = self.store.trunks.shared_steps(trial.variant) if can_branch else 0
        self.tasks.append(Task(trial.variant, steps, stage, is_certain, shared, checkpoints))


def describe_study(work: RemainingWork, parallel: int, price: float | None) -> dict[str, str]:
    """The lines that `--dry-run` prints."""
    study = work.study
    step_tokens = functools.cache(lambda variant: Schedule.of(variant.config).tokens_per_step)
    tokens = [sum(t.steps * step_tokens(t.variant) for t in tasks) for tasks in work.cases]
    runs = [len(tasks) for tasks in work.cases]
    fields = {"Arms": ", ".join(next(iter(study.rungs.values())))}
    if study.file.ladder:
        fields["Rungs"] = ", ".join(study.rungs)
    fields["Runs"] = f"{_span(runs)} to do, {work.finished:,} finished"
    fields["Tokens"] = _span(tokens)
    fields["Disk"] = "at most " + describe_disk(work.disk_needed(parallel), study.out)
    extra = sum(not task.is_certain for task in work.tasks if task.stage[0] == "grid")
    if extra:
        limit = study.file.grid_extensions
        fields["Grids"] = f"each may be extended {limit} × at its edges: {extra:,} of those runs"
    if work.tasks:
        fields |= _describe_trunks(work) | _describe_time(work, parallel, price)
    for name, rung in work.rungs.items():
        fields[f"Detects at {name}" if name else "Detects"] = _describe_power(study, rung)
    unchecked = [item for check in work.store.preflights.values() for item in check.unchecked]
    if unchecked:
        fields["Not checked"] = "; ".join(dict.fromkeys(unchecked))
    return fields


def _describe_trunks(work: RemainingWork) -> dict[str, str]:
    baselines = [rung[work.study.file.baseline][0] for rung in work.study.rungs.values()]
    if any(map(work.store.trunks.shared_steps, baselines)):
        return {"Trunks": "each rung branches from the one below, where their schedules part"}
    if any(differ_only_in_budget(lower, upper) for lower, upper in pairwise(baselines)):
        return {"Trunks": "rungs could share steps, with warmup_hold_decay and train.warmup_steps"}
    return {}


def _describe_time(work: RemainingWork, parallel: int, price: float | None) -> dict[str, str]:
    """The time and cost as asked for, and the --parallel and --nproc-per-node that are fastest."""
    given = (parallel, work.store.ranks)
    configs = [variant.config for variant in work.study.variants]
    machines = [Machine.of(config, parallel * work.store.ranks) for config in configs]
    machine = next((machine for machine in machines if machine.gpu), machines[0])

    layouts = []
    for ranks in range(1, machine.count + 1) if machine.gpu else [1]:
        if all(config.train.batch_size % ranks == 0 for config in configs):
            layouts.append((min(machine.count // ranks, len(work.tasks)), ranks))
    forecasts = {layout: _forecast(work, machine, *layout, price) for layout in {*layouts, given}}
    best = min(layouts, key=lambda layout: forecasts[layout][0])
    advice = "--parallel {} --nproc-per-node {}".format(*best)
    if best == given:
        advice += ", as given"
    else:
        advice += ": " + "; ".join(t.partition(" on ")[0] for t in forecasts[best][1].values())
    return forecasts[given][1] | {"Recommended": advice}


def _forecast(
    work: RemainingWork, machine: Machine, parallel: int, ranks: int, price: float | None
) -> tuple[float, dict[str, str]]:
    """The seconds of the best and the worst case added up, and the lines for time and cost."""
    threads = max(1, machine.count // (parallel * ranks))
    slowdown = max(1, parallel * ranks / machine.count)
    runs = dict.fromkeys((task.variant, task.steps) for tasks in work.cases for task in tasks)
    times = {(v, steps): machine.forecast(v.config, steps, ranks, threads) for v, steps in runs}
    seconds = []
    for tasks in work.cases:
        durations = [(times[task.variant, task.steps].seconds, task.stage) for task in tasks]
        seconds.append(slowdown * _wall_time(durations, parallel))
    bases = dict.fromkeys(times[task.variant, task.steps].basis for task in work.worst_case)
    where = machine.describe(ranks, threads)
    if parallel > 1:
        where += f", {parallel} at a time"
    gpus = parallel * ranks if machine.gpu else 1
    return sum(seconds), cost_fields(seconds, where, "; in part ".join(bases), gpus, price)


def _wall_time(durations: list[tuple[float, Stage]], parallel: int) -> float:
    """Within each stage, the longest run goes first, to the slot that is free soonest."""
    slots: dict[Stage, list[float]] = defaultdict(lambda: [0.0] * parallel)
    for seconds, stage in sorted(durations, reverse=True):
        slots[stage].sort()
        slots[stage][0] += seconds
    return sum(map(max, slots.values()))


def _describe_power(study: Study, rung: RungState) -> str:
    if study.looks.last == 1 or not rung.contrasts:
        return "nothing, as a verdict needs two arms and two seeds"
    estimates = [contrast.estimate for contrast in rung.contrasts.values()]
    deviations = [found.deviation for found in estimates if found and found.count >= MIN_PAIRS]
    if deviations:
        deviation = max(deviations)
        noise = f"the largest measured deviation of an arm's differences, {deviation:.2g}"
    else:
        deviation = 2**0.5 * study.file.noise
        noise = f"an assumed deviation of {study.file.noise} between seeds, as if unpaired"
    smallest = deviation * study.looks.detectable(len(rung.contrasts))
    return f"a difference of {smallest:.2g} four times in five, at {noise}"


def _span(counts: list[int]) -> str:
    return " to ".join(f"{count:,}" for count in dict.fromkeys(counts))
