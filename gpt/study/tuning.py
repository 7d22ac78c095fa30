"""Choose an arm's point on seeds of its own, and extend the grid while the best is at an edge."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpt.optim.schedule import Schedule
from gpt.study.design import Study
from gpt.study.grid import meaning
from gpt.study.trials import Outcomes, Trial, Variant

# A grid is not extended to runs that cost more than those it lists, give or take rounding.
SAME_COST = 1.05


class Score(NamedTuple):
    """The lower the better. The test loss plays no part."""

    failures: int
    val_loss: float


class Edge(NamedTuple):
    key: str
    value: float
    neighbour: float


@dataclass
class Tuning:
    cells: list[Variant]
    best: Variant
    trials: list[Trial] = field(default_factory=list)
    is_done: bool = True
    has_crashed: bool = False
    """A run of the grid has no result, so no point is chosen until it has been run again."""
    extensions_left: int = 0
    edges: list[str] = field(default_factory=list)
    """The keys for which a better value may lie beyond the grid."""
    idle: list[str] = field(default_factory=list)
    """Those whose values all gave the very same losses."""


def tune(study: Study, listed: list[Variant], outcomes: Outcomes) -> Tuning:
    if len(listed) == 1:
        return Tuning(listed, listed[0])

    def score(cell: Variant) -> Score:
        runs = [outcomes.of(trial) for trial in study.tuning_trials(cell)]
        sound = [run for run in runs if run.status == "completed" and not run.skipped_too_much]
        return Score(len(runs) - len(sound), sum(run.val_loss or 0 for run in sound))

    cells, left = list(listed), study.file.grid_extensions
    while True:
        # Where every point fails, the lowest values are the likeliest way out.
        best = min(cells, key=lambda cell: (score(cell), [*_numbers(cell).values()]))
        trials = [trial for cell in cells for trial in study.tuning_trials(cell)]
        has_crashed = any(outcomes.of(trial).status == "crashed" for trial in trials)
        if has_crashed or any(outcomes.of(trial).is_awaited for trial in trials):
            return Tuning(
                cells, best, trials, is_done=False, has_crashed=has_crashed, extensions_left=left
            )
        edges = [e for e in _edges(cells, best, score) if not _is_a_bound(study, best, e)]
        further = (_beyond(study, edge, cells, listed, outcomes) for edge in edges)
        if not left or not (new := next(filter(None, further), None)):
            idle = [key for key in best.tuned if _is_idle(_line(cells, best, key), score)]
            return Tuning(cells, best, trials, edges=[edge.key for edge in edges], idle=idle)
        cells, left = [*cells, *new], left - 1


def most_new_points(cells: list[Variant], extensions: int) -> list[int]:
    """For each extension, the most points that it can add."""
    keys = {key for cell in cells for key in _numbers(cell)}
    sizes = [len({_numbers(cell).get(key) for cell in cells} - {None}) for key in keys]
    sizes, added = [size for size in sizes if size > 1], list[int]()
    while sizes and len(added) < extensions:
        sizes.sort()
        added.append(-(-(len(cells) + sum(added)) // sizes[0]))
        sizes[0] += 1
    return added


def changes_the_size(cells: list[Variant]) -> bool:
    costs = [Schedule.of(cell.config).flops for cell in cells]
    return max(costs) > 1.25 * min(costs)


def _numbers(cell: Variant) -> dict[str, float]:
    meanings = {key: meaning(value) for key, value in cell.tuned.items()}
    return {key: number for key, number in meanings.items() if isinstance(number, float)}


def _line(cells: list[Variant], through: Variant, key: str) -> list[Variant]:
    """The cells that differ from one in this key alone, and that one."""
    return [c for c in cells if key in c.tuned and c.tuned | {key: 0} == through.tuned | {key: 0}]


def _is_idle(line: list[Variant], score: Callable[[Variant], Score]) -> bool:
    return len(line) > 1 and len({*map(score, line)}) == 1 and not score(line[0]).failures


def _edges(
    cells: list[Variant], best: Variant, score: Callable[[Variant], Score]
) -> Iterator[Edge]:
    for key, value in _numbers(best).items():
        line = {_numbers(c)[key]: c for c in _line(cells, best, key) if key in _numbers(c)}
        others = [other for other in line if other != value]
        if others and not min(others) < value < max(others):
            neighbour = min(others, key=lambda other: abs(other - value))
            if not _is_idle([best, line[neighbour]], score):
                yield Edge(key, value, neighbour)


def _next_values(edge: Edge) -> list[str]:
    """The grid's last step once more, as a ratio where there is one. Then the nearest whole."""
    value, neighbour = edge.value, edge.neighbour
    if 0.8 <= min(value, neighbour) <= max(value, neighbour) < 1:  # as betas are spaced
        new = 1 - float(f"{(1 - value) ** 2 / (1 - neighbour):.3g}")
    else:
        new = value**2 / neighbour if value * neighbour > 0 else 2 * value - neighbour
        new = new if new.is_integer() else float(f"{new:.3g}")
    outward = [n for n in (new, round(new)) if (n - value) * (value - neighbour) > 0]
    return [f"{number:.12g}" for number in dict.fromkeys(outward)]


def _is_a_bound(study: Study, best: Variant, edge: Edge) -> bool:
    """As no weight decay is, or one head."""
    moved = (study.moved(best, edge.key, value) for value in _next_values(edge))
    return edge.value in (0, 1) and not any(moved)


def _beyond(
    study: Study, edge: Edge, cells: list[Variant], listed: list[Variant], outcomes: Outcomes
) -> list[Variant]:
    """The grid's outermost points, moved one step further out. None if one cannot be."""
    outermost = [cell for cell in cells if _numbers(cell).get(edge.key) == edge.value]
    dearest = SAME_COST * max(Schedule.of(cell.config).flops for cell in listed)
    for value in _next_values(edge):
        moved = filter(None, (study.moved(cell, edge.key, value) for cell in outermost))
        new = [c for c in moved if Schedule.of(c.config).flops <= dearest and outcomes.can_run(c)]
        if len(new) == len(outermost):
            return new
    return []
