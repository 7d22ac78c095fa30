"""From a study's file to the cells of every arm at every rung."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpt.config.loading import Setting, build_config, file_settings, flatten, names_a_part, part_key
from gpt.config.shipped import STUDIES, find
from gpt.errors import UserError
from gpt.optim.schedule import Schedule
from gpt.records.local_paths import shown_key
from gpt.study.definitions import shown
from gpt.study.file import CONTROL, StudyFile, read_study_file
from gpt.study.grid import LIST_KEYS, MAX_RUNS, TEST_SETS_KEY, Grid, meaning
from gpt.study.results import read_result
from gpt.study.sequential import InterimAnalyses
from gpt.study.trials import Trial, Variant
from gpt.training.spec import Loader, resolve

Rung = dict[str, list[Variant]]
"""By arm, the points that its grid lists."""
Spellings = dict[tuple[str, object], Any]
"""By key and value, how the study's folders spell a tuned value: 8e-3, or else 0.008."""

SHARED_BUDGET = "The baseline's budget"


@dataclass(frozen=True)
class Study:
    name: str
    file: StudyFile
    looks: InterimAnalyses
    rungs: dict[str, Rung]
    """From the least compute to the most. Without a ladder there is one, with an empty name."""
    overrides: dict[str, str]
    out: Path
    loader: Loader
    spellings: Spellings
    _moved: dict[tuple[Variant, str, str], Variant | None] = field(default_factory=dict)

    @property
    def cells(self) -> list[Variant]:
        return [cell for rung in self.rungs.values() for cells in rung.values() for cell in cells]

    @property
    def moved_cells(self) -> list[Variant]:
        """Those that grids have been extended by, or might have been."""
        return list(filter(None, self._moved.values()))

    def trials(self, cell: Variant, count: int | None = None) -> list[Trial]:
        """With the first `count` of the seeds that are tested, or all."""
        return [Trial(cell, seed, self.out) for seed in self.file.seeds[:count]]

    def tuning_trials(self, cell: Variant) -> list[Trial]:
        return [Trial(cell, seed, self.out) for seed in self.file.tuning_seeds]

    def moved(self, cell: Variant, key: str, value: str) -> Variant | None:
        """The cell with another value for a tuned key, if that is a valid one."""
        if (cell, key, value) not in self._moved:
            last = max(i for i, setting in enumerate(cell.settings) if setting.key == key)
            settings = list(cell.settings)
            settings[last] = settings[last]._replace(value=value)
            try:
                recipe = resolve(settings, self.loader)
                tuned = _respelt(cell.tuned | {key: value}, self.spellings)
                new = replace(cell, tuned=tuned, settings=settings, recipe=recipe)
            except UserError:
                new = None
            self._moved[cell, key, value] = new
        return self._moved[cell, key, value]


def load_study(
    name: str, out: Path, overrides: Iterable[Setting] = (), *, trust_code: bool = False
) -> Study:
    path, overrides = find(name, among=STUDIES), list(overrides)
    file, looks = read_study_file(path)
    arms, ladder = (
        {n: flatten(keys or {}, f"{path}, {kind} {n}", path.parent) for n, keys in named.items()}
        for kind, named in (("arm", file.arms), ("rung", file.ladder or {"": None}))
    )
    if file.control:
        arms[CONTROL] = [*arms[file.baseline], Setting("train.nudge", True, str(path))]
    shared = [
        *flatten({"imports": file.imports}, str(path), path.parent),
        *flatten(file.set or {}, str(path), path.parent),
        *flatten(file.grid or {}, f"{path}, grid"),
    ]
    of_arms, of_rungs = ([s for own in named.values() for s in own] for named in (arms, ladder))
    _refuse_seed([*shared, *of_arms, *of_rungs, *overrides])
    _refuse_overruled(overrides, [*of_arms, *of_rungs])
    _refuse_overruled(*([s for s in own if not _is_list(s)] for own in (of_rungs, of_arms)))

    if (tested := len(ladder) * len(arms) * looks.last) > MAX_RUNS:
        raise UserError(f"The study is over the limit of {MAX_RUNS:,} runs. Split it up.")
    most_points = max(1, (MAX_RUNS - tested) // (len(ladder) * len(arms) * file.grid_seeds))
    grid = Grid(Loader(trust_code), most_points)
    spellings = _earlier_spellings(out)
    rungs = {
        rung: _rung(rung, [*shared, *own, *overrides], arms, file, path, grid, spellings)
        for rung, own in ladder.items()
    }
    grid.refuse_unused([*shared, *of_rungs, *overrides])
    compute = {Schedule.of(rung[file.baseline][0].config).flops: n for n, rung in rungs.items()}
    if len(compute) < len(rungs):
        raise UserError(
            f"{path}: two rungs take the same compute. Give each its own size or budget."
        )
    order = [compute[flops] for flops in sorted(compute)]
    given = {shown_key(s.key): str(shown(s.key, s.value)) for s in overrides if s.key != "imports"}
    return Study(
        path.stem, file, looks, {n: rungs[n] for n in order}, given, out, grid.loader, spellings
    )


def _rung(
    rung: str,
    shared: list[Setting],
    arms: dict[str, list[Setting]],
    file: StudyFile,
    path: Path,
    grid: Grid,
    spellings: Spellings,
) -> Rung:
    def cells(arm: str, shared: list[Setting], own: list[Setting]) -> list[Variant]:
        names = [file.base, *(str(s.value) for s in [*shared, *own] if s.key == "extends")]
        base = file_settings(find(names[-1], named_in=path))
        shared, own = ([s for s in some if s.key != "extends"] for some in (shared, own))
        if file.test_set:
            listed = [s for s in [*base, *shared, *own] if s.key == TEST_SETS_KEY]
            names = [*dict.fromkeys([*build_config(listed).data.test_sets, file.test_set])]
            own = [*own, Setting(TEST_SETS_KEY, names, str(path))]
        return [
            Variant(
                rung, arm, _respelt(tuned, spellings), settings, recipe, _overruled_budget(settings)
            )
            for tuned, settings, recipe in grid.points(base, shared, own)
        ]

    # A budget can depend on the model's size or on an arm's base, so the baseline's goes for all.
    budgets = [setting for setting in shared if setting.key == "train.tokens"]
    if not budgets or not _is_list(budgets[-1]):
        own = [setting for setting in arms[file.baseline] if setting.key != "train.tokens"]
        budget = Schedule.of(cells(file.baseline, shared, own)[0].config).budget
        shared = [*shared, Setting("train.tokens", budget, SHARED_BUDGET)]
    return {arm: cells(arm, shared, own) for arm, own in arms.items()}


def _earlier_spellings(out: Path) -> Spellings:
    rungs = earlier.all_rungs.values() if (earlier := read_result(out)) else ()
    points = (point for rung in rungs for arm in rung.arms.values() for point in arm.grid)
    return {(key, meaning(text)): text for point in points for key, text in point.settings.items()}


def _respelt(tuned: dict[str, Any], spellings: Spellings) -> dict[str, Any]:
    return {key: spellings.get((key, meaning(text)), text) for key, text in tuned.items()}


def _overruled_budget(settings: list[Setting]) -> str | None:
    """A remark for an arm that extends a config with a budget of its own."""
    *_, own, last = [None, None, *(s for s in settings if s.key == "train.tokens")]
    if own and last and last.origin == SHARED_BUDGET:
        budget = build_config([own]).train.tokens
        if budget not in (last.value, "chinchilla"):
            return (
                f"it has the baseline's budget, not its config's {budget:,}. Set its train.tokens"
            )
    return None


def _is_list(setting: Setting) -> bool:
    return isinstance(setting.value, list) and setting.key not in LIST_KEYS


def _refuse_seed(settings: list[Setting]) -> None:
    for key, _, origin in settings:
        if key == "train.seed":
            raise UserError(
                f"{origin}: a study's `seeds` set train.seed, and runs with one seed would be no "
                "replicates. Remove it, and list the seeds that you want there."
            )


def _refuse_overruled(general: list[Setting], particular: list[Setting]) -> None:
    """Whichever of two such values won, the other's author would not get what they asked for."""

    def clash(one: Setting, other: Setting) -> bool:
        if names_a_part(one) and names_a_part(other):
            return part_key(one.key) == part_key(other.key)
        return one.key == other.key != "imports"

    for one in general:
        if other := next((other for other in particular if clash(one, other)), None):
            raise UserError(
                f"{one.origin} sets {one.key}, and so does {other.origin}. Keep one of the two, "
                "if need be in a copy of the study."
            )
