"""Turn a study's file into the variants of every arm at every rung."""

import itertools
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
from gpt.study.grid import LIST_KEYS, MAX_RUNS, TEST_SETS_KEY, TOO_MANY_RUNS, Grid
from gpt.study.results import read_result
from gpt.study.statistics import InterimAnalyses
from gpt.study.trials import Trial, Variant, normalized
from gpt.training.spec import Loader, resolve

Rung = dict[str, list[Variant]]
"""For each arm, the points that its grid lists."""
Spellings = dict[tuple[str, object], Any]
"""How existing run folders spell each tuned key's value, such as 8e-3 for 0.008."""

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
    _added: dict[tuple[Variant, str, str], Variant | None] = field(default_factory=dict)

    @property
    def variants(self) -> list[Variant]:
        return [v for rung in self.rungs.values() for grid in rung.values() for v in grid]

    @property
    def added_variants(self) -> list[Variant]:
        """Every variant that `with_value` has made for extending a grid."""
        return [variant for variant in self._added.values() if variant]

    def trials(self, variant: Variant, count: int | None = None) -> list[Trial]:
        """One for each of the first `count` tested seeds, or for all of them."""
        return [Trial(variant, seed, self.out) for seed in self.file.seeds[:count]]

    def tuning_trials(self, variant: Variant) -> list[Trial]:
        return [Trial(variant, seed, self.out) for seed in self.file.tuning_seeds]

    def with_value(self, variant: Variant, key: str, value: str) -> Variant | None:
        """The variant with another value for a tuned key, or None if that value is invalid."""
        if (variant, key, value) not in self._added:
            settings = list(variant.settings)
            last = max(i for i, setting in enumerate(settings) if setting.key == key)
            settings[last] = settings[last]._replace(value=value)
            tuned = _respelt(variant.tuned | {key: value}, self.spellings)
            try:
                spec = resolve(settings, self.loader)
                new = replace(variant, tuned=tuned, settings=settings, spec=spec)
            except UserError:
                new = None
            self._added[variant, key, value] = new
        return self._added[variant, key, value]


def load_study(
    name: str, out: Path, overrides: Iterable[Setting] = (), *, trust_code: bool = False
) -> Study:
    path = find(name, among=STUDIES)
    file, looks = read_study_file(path)
    overrides = list(overrides)
    arms = _named_settings(file.arms, "arm", path)
    ladder = _named_settings(file.ladder or {"": None}, "rung", path)
    if file.control:
        arms[CONTROL] = [*arms[file.baseline], Setting("train.nudge", True, str(path))]
    shared = [
        *flatten({"imports": file.imports}, str(path), path.parent),
        *flatten(file.set or {}, str(path), path.parent),
        *flatten(file.grid or {}, f"{path}, grid"),
    ]
    of_arms = [setting for own in arms.values() for setting in own]
    of_rungs = [setting for own in ladder.values() for setting in own]
    _refuse_seed(shared + of_arms + of_rungs + overrides)
    _refuse_conflicts(overrides, of_arms + of_rungs)
    _refuse_conflicts(
        [s for s in of_rungs if not _is_list(s)], [s for s in of_arms if not _is_list(s)]
    )

    grids = len(ladder) * len(arms)
    spare_runs = MAX_RUNS - grids * looks.last
    if spare_runs < 0:
        raise UserError(TOO_MANY_RUNS)
    grid = Grid(Loader(trust_code), max_points=max(1, spare_runs // (grids * file.grid_seeds)))
    spellings = _earlier_spellings(out)

    def variants(rung: str, arm: str, common: list[Setting], own: list[Setting]) -> list[Variant]:
        return [
            Variant(rung, arm, _respelt(tuned, spellings), chosen, spec, _budget_warning(chosen))
            for tuned, chosen, spec in grid.points(*_arm_layers(file, path, common, own))
        ]

    rungs: dict[str, Rung] = {}
    for rung, rung_settings in ladder.items():
        common = shared + rung_settings + overrides
        # A budget can depend on the model's size or an arm's base, so all arms get the baseline's.
        budgets = [setting for setting in common if setting.key == "train.tokens"]
        if not budgets or not _is_list(budgets[-1]):
            own = [setting for setting in arms[file.baseline] if setting.key != "train.tokens"]
            baseline = variants(rung, file.baseline, common, own)[0]
            budget = Schedule.of(baseline.config).budget
            common.append(Setting("train.tokens", budget, SHARED_BUDGET))
        rungs[rung] = {arm: variants(rung, arm, common, own) for arm, own in arms.items()}
    grid.refuse_unused(shared + of_rungs + overrides)

    flops = {n: Schedule.of(rung[file.baseline][0].config).flops for n, rung in rungs.items()}
    if len(set(flops.values())) < len(rungs):
        raise UserError(
            f"{path}: two rungs take the same compute. Give each its own size or budget."
        )
    rungs = dict(sorted(rungs.items(), key=lambda item: flops[item[0]]))
    given = {shown_key(s.key): str(shown(s.key, s.value)) for s in overrides if s.key != "imports"}
    return Study(path.stem, file, looks, rungs, given, out, grid.loader, spellings)


def _named_settings(named: dict[str, Any], kind: str, path: Path) -> dict[str, list[Setting]]:
    return {n: flatten(keys or {}, f"{path}, {kind} {n}", path.parent) for n, keys in named.items()}


def _arm_layers(
    file: StudyFile, path: Path, common: list[Setting], own: list[Setting]
) -> tuple[list[Setting], list[Setting], list[Setting]]:
    """The settings of an arm's base config, those common to all arms, and its own."""
    bases = [file.base, *(str(s.value) for s in common + own if s.key == "extends")]
    base = file_settings(find(bases[-1], named_in=path))
    common = [setting for setting in common if setting.key != "extends"]
    own = [setting for setting in own if setting.key != "extends"]
    if file.test_set:
        listed = build_config([s for s in [*base, *common, *own] if s.key == TEST_SETS_KEY])
        names = list(dict.fromkeys([*listed.data.test_sets, file.test_set]))
        own.append(Setting(TEST_SETS_KEY, names, str(path)))
    return base, common, own


def _earlier_spellings(out: Path) -> Spellings:
    earlier = read_result(out)
    points = earlier.grid_points if earlier else []
    return {(key, normalized(text)): text for p in points for key, text in p.settings.items()}


def _respelt(tuned: dict[str, Any], spellings: Spellings) -> dict[str, Any]:
    return {key: spellings.get((key, normalized(text)), text) for key, text in tuned.items()}


def _budget_warning(settings: list[Setting]) -> str | None:
    """Warn an arm that extends a config whose own budget is replaced by the baseline's."""
    budgets = [setting for setting in settings if setting.key == "train.tokens"]
    if len(budgets) < 2 or budgets[-1].origin != SHARED_BUDGET:
        return None
    own = build_config([budgets[-2]]).train.tokens
    if own in (budgets[-1].value, "chinchilla"):
        return None
    return f"it has the baseline's budget, not its config's {own:,}. Set its train.tokens"


def _is_list(setting: Setting) -> bool:
    return isinstance(setting.value, list) and setting.key not in LIST_KEYS


def _refuse_seed(settings: list[Setting]) -> None:
    for key, _, origin in settings:
        if key == "train.seed":
            raise UserError(
                f"{origin}: a study's `seeds` set train.seed, and runs with one seed would be no "
                "replicates. Remove it, and list the seeds that you want there."
            )


def _refuse_conflicts(general: list[Setting], particular: list[Setting]) -> None:
    """Refuse a key that both lists set, as one of its values would be ignored."""
    for one, other in itertools.product(general, particular):
        if names_a_part(one) and names_a_part(other):
            is_same = part_key(one.key) == part_key(other.key)
        else:
            is_same = one.key == other.key != "imports"
        if is_same:
            raise UserError(
                f"{one.origin} sets {one.key}, and so does {other.origin}. Keep one of the two, "
                "if need be in a copy of the study."
            )
