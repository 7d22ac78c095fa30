"""Expand an arm's settings into the points of its grid. A setting that has a list is tuned."""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpt.config.choice import PART_KEYS
from gpt.config.loading import Setting, build_config, flatten, names_a_part, part_key
from gpt.errors import UserError, suggest
from gpt.parts.binding import available
from gpt.parts.importer import run_code
from gpt.parts.options import Option, options_of, read_option
from gpt.study.trials import normalized
from gpt.training.spec import Loader, RunSpec, resolve

MAX_RUNS = 2000
TOO_MANY_RUNS = f"The study is over the limit of {MAX_RUNS:,} runs. Split it up."
TEST_SETS_KEY = "data.test_sets"
LIST_KEYS = (TEST_SETS_KEY, "train.keep_steps")


class Point(NamedTuple):
    tuned: dict[str, Any]
    settings: list[Setting]
    spec: RunSpec


@dataclass
class Grid:
    loader: Loader
    max_points: int
    known_options: set[str] = field(default_factory=set)
    """The dotted keys of the options that some arm's parts have."""

    def points(self, base: list[Setting], shared: list[Setting], own: list[Setting]) -> list[Point]:
        """An arm's own value replaces the grid's.

        An option that the study sets for all arms, without naming its part, goes to those that
        have it.
        """
        loose = _loose_options(shared)
        settings = [s for s in [*shared, *own] if s not in loose]
        settings += [s for s in loose if all(s.key != other.key for other in own)]
        points: dict[str, Point] = {}
        # The parts come first, because they decide which options there are, and which take lists.
        for parts, named in self._expand(settings, [s for s in settings if names_a_part(s)]):
            options = self._options([*base, *named])
            named = [s for s in named if s not in loose or s.key in options]
            lists = [s for s in named if not _is_one_value(s, options)]
            for tuned, chosen in self._expand(named, lists):
                whole = [*base, *chosen]
                spec = resolve(whole, self.loader)
                points[str(parts | tuned)] = Point(parts | tuned, whole, spec)
                if len(points) > self.max_points:
                    raise UserError(TOO_MANY_RUNS)
        order = [setting.key for setting in [*shared, *own]]
        return [
            point._replace(tuned={key: point.tuned[key] for key in order if key in point.tuned})
            for point in points.values()
        ]

    def refuse_unused(self, shared: list[Setting]) -> None:
        for key, _, origin in _loose_options(shared):
            if key not in self.known_options:
                hint = suggest(key, self.known_options) if self.known_options else "Remove it."
                raise UserError(f"{origin}: {key} is not an option of any arm's part. {hint}")

    def _expand(
        self, settings: list[Setting], candidates: list[Setting]
    ) -> list[tuple[dict[str, Any], list[Setting]]]:
        """Every combination of the candidates' lists, unless a later setting overrides one."""
        last = {setting.key.removesuffix(".name"): setting for setting in settings}
        lists = [setting for setting in candidates if isinstance(setting.value, list)]
        tuned = [setting for setting in lists if setting in last.values()]
        for key, values, origin in tuned:
            if not values or len(set(map(normalized, values))) < len(values):
                raise UserError(f"{origin}: list each value of {key} once, and at least one.")
        if math.prod(len(setting.value) for setting in tuned) > self.max_points:
            raise UserError(TOO_MANY_RUNS)

        combinations = []
        for values in itertools.product(*(setting.value for setting in tuned)):
            point = {setting.key: value for setting, value in zip(tuned, values)}
            chosen = []
            for setting in settings:
                if setting in tuned:
                    chosen += flatten({setting.key: point[setting.key]}, setting.origin)
                elif setting not in lists:
                    chosen.append(setting)
            combinations.append((point, chosen))
        return combinations

    def _options(self, settings: list[Setting]) -> dict[str, Option]:
        choices = build_config([s for s in settings if names_a_part(s)]).choices
        imported = run_code(self.loader.code(settings))
        options = {}
        for kind, choice in choices.items():
            factory = available(kind, imported).get(choice)
            if factory:
                for name, option in options_of(kind, choice, factory).items():
                    options[f"{PART_KEYS[kind]}.{name.lower()}"] = option
        self.known_options |= options.keys()
        return options


def _loose_options(shared: list[Setting]) -> list[Setting]:
    """The options that are set for all arms without naming the part that they belong to."""
    named = {
        (part_key(s.key), s.origin)
        for s in shared
        if names_a_part(s) and not isinstance(s.value, list)
    }
    options = [s for s in shared if part_key(s.key) and not names_a_part(s)]
    return [s for s in options if (part_key(s.key), s.origin) not in named]


def _is_one_value(setting: Setting, options: dict[str, Option]) -> bool:
    """Whether a list is a single value, such as an optimizer's betas, and not values to tune."""
    if setting.key in LIST_KEYS:
        return True
    option = options.get(setting.key)
    values = setting.value
    if not option or not isinstance(values, list) or any(isinstance(v, list) for v in values):
        return False
    if option.annotation is option.empty and not isinstance(option.default, list | tuple):
        return False  # an option without a type would accept any list
    with suppress(ValueError):
        return isinstance(read_option(option, values), list | tuple | set)
    return False
