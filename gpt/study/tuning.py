"""Choose an arm's best grid point on separate seeds. Extend the grid while that is at an edge."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gpt.optim.schedule import Schedule
from gpt.study.design import Study
from gpt.study.trials import Outcome, Outcomes, Trial, Variant

# A grid is not extended to runs that cost more than those it lists, give or take rounding.
SAME_COST = 1.05


class Score(NamedTuple):
    """Lower is better. The test loss plays no part."""

    failures: int
    val_loss: float


class Edge(NamedTuple):
    """The best point's value for a key is the lowest or highest. `neighbour` is the next one in."""

    key: str
    value: float
    neighbour: float


@dataclass
class Tuning:
    variants: list[Variant]
    best: Variant
    trials: list[Trial] = field(default_factory=list)
    is_done: bool = True
    has_crashed: bool = False
    """A run of the grid has no result, so no point is chosen until it has been run again."""
    extensions_left: int = 0
    edges: list[str] = field(default_factory=list)
    """The keys for which a better value may lie beyond the grid."""
    keys_without_effect: list[str] = field(default_factory=list)


def tune(study: Study, listed: list[Variant], outcomes: Outcomes) -> Tuning:
    if len(listed) == 1:
        return Tuning(listed, listed[0])
    variants = listed
    extensions_left = study.file.grid_extensions
    while True:
        trials = [trial for variant in variants for trial in study.tuning_trials(variant)]
        runs = {v: [outcomes.of(trial) for trial in study.tuning_trials(v)] for v in variants}
        scores = {variant: _score(runs[variant]) for variant in variants}
        # If every point fails, the lowest values are the most likely to lead to one that works.
        best = min(variants, key=lambda variant: (scores[variant], list(variant.numbers.values())))
        tuning = Tuning(variants, best, trials)

        all_runs = [run for variant in variants for run in runs[variant]]
        tuning.has_crashed = any(run.status == "crashed" for run in all_runs)
        if tuning.has_crashed or any(run.is_awaited for run in all_runs):
            tuning.is_done = False
            tuning.extensions_left = extensions_left
            return tuning

        edges = [edge for edge in _edges(scores, best) if not _is_at_limit(study, best, edge)]
        added = _extend(study, edges, variants, listed, outcomes) if extensions_left else []
        if not added:
            tuning.edges = [edge.key for edge in edges]
            for key in best.tuned:
                if _are_tied([scores[variant] for variant in _line(variants, best, key)]):
                    tuning.keys_without_effect.append(key)
            return tuning
        variants = variants + added
        extensions_left -= 1


def most_new_points(variants: list[Variant], extensions: int) -> list[int]:
    """For each extension, the most points that it can add."""
    keys = {key for variant in variants for key in variant.numbers}
    sizes = [len({v.numbers[key] for v in variants if key in v.numbers}) for key in keys]
    sizes = [size for size in sizes if size > 1]
    added: list[int] = []
    while sizes and len(added) < extensions:
        sizes.sort()  # a new value for the key with the fewest values adds the most points
        added.append(math.ceil((len(variants) + sum(added)) / sizes[0]))
        sizes[0] += 1
    return added


def _score(runs: list[Outcome]) -> Score:
    good = [run for run in runs if run.status == "completed" and not run.skipped_too_much]
    return Score(len(runs) - len(good), sum(run.val_loss or 0 for run in good))


def _are_tied(scores: list[Score]) -> bool:
    return len(scores) > 1 and len(set(scores)) == 1 and not scores[0].failures


def _line(variants: list[Variant], through: Variant, key: str) -> list[Variant]:
    """The variants that differ from `through` in this key at most."""
    rest = through.tuned | {key: None}
    return [v for v in variants if key in v.tuned and v.tuned | {key: None} == rest]


def _edges(scores: dict[Variant, Score], best: Variant) -> list[Edge]:
    edges = []
    for key, value in best.numbers.items():
        line = {v.numbers[key]: v for v in _line(list(scores), best, key) if key in v.numbers}
        others = [other for other in line if other != value]
        if others and not min(others) < value < max(others):
            neighbour = min(others, key=lambda other: abs(other - value))
            if not _are_tied([scores[best], scores[line[neighbour]]]):
                edges.append(Edge(key, value, neighbour))
    return edges


def _next_values(edge: Edge) -> list[str]:
    """One more step outwards, by the same ratio if possible. Then that, rounded to an integer."""
    _, value, neighbour = edge
    if 0.8 <= min(value, neighbour) <= max(value, neighbour) < 1:  # betas: 0.9, 0.99, 0.999
        new = 1 - float(f"{(1 - value) ** 2 / (1 - neighbour):.3g}")
    else:
        new = value**2 / neighbour if value * neighbour > 0 else 2 * value - neighbour
        new = new if new.is_integer() else float(f"{new:.3g}")
    outward = [n for n in (new, round(new)) if (n - value) * (value - neighbour) > 0]
    return [f"{number:.12g}" for number in dict.fromkeys(outward)]


def _is_at_limit(study: Study, best: Variant, edge: Edge) -> bool:
    """Whether the setting can go no further, as with zero weight decay or one head."""
    further = (study.with_value(best, edge.key, value) for value in _next_values(edge))
    return edge.value in (0, 1) and not any(further)


def _extend(
    study: Study,
    edges: list[Edge],
    variants: list[Variant],
    listed: list[Variant],
    outcomes: Outcomes,
) -> list[Variant]:
    """New points one step beyond the first edge at which all of them can run."""
    if not edges:
        return []
    max_flops = SAME_COST * max(Schedule.of(variant.config).flops for variant in listed)
    for edge in edges:
        outermost = [variant for variant in variants if variant.numbers.get(edge.key) == edge.value]
        for value in _next_values(edge):
            moved = [study.with_value(variant, edge.key, value) for variant in outermost]
            affordable = [v for v in moved if v and Schedule.of(v.config).flops <= max_flops]
            if len(affordable) == len(outermost) and all(map(outcomes.can_run, affordable)):
                return affordable
    return []
