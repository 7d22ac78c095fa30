"""Give each choice in a config its class, and check its options."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from gpt.config.choice import PART_KEYS, Choice, Factory, chosen
from gpt.config.values import Section
from gpt.errors import UserError, suggest
from gpt.model import build  # noqa: F401 (it imports our parts, which register)
from gpt.model.registry import REGISTRY, Parts, live_parts
from gpt.parts.options import SET_ELSEWHERE, options_of, read_option

Settings = TypeVar("Settings", bound=Section)
Blame = Callable[[str], object]
"""From a dotted key to the file or the option that set it."""


def available(kind: str, imported: Parts) -> dict[str, Factory]:
    """A user's part wins over a shipped one, so shipping a new name never changes a user's run."""
    parts = shipped_parts() | live_parts() | imported
    return {name: factory for (its_kind, name), factory in parts.items() if its_kind == kind}


def shipped_parts() -> Parts:
    return {(kind, name): REGISTRY[kind][name] for kind in REGISTRY for name in REGISTRY[kind]}


def bind(section: Settings, kinds: Iterable[str], imported: Parts, blame: Blame) -> Settings:
    bound = {
        PART_KEYS[kind].partition(".")[2]: _bind(kind, chosen(section, kind), imported, blame)
        for kind in kinds
    }
    return section.model_copy(update=bound)


def _bind(kind: str, choice: Choice, imported: Parts, blame: Blame) -> Choice:
    key = PART_KEYS[kind]
    name = str(choice)
    factories = available(kind, imported)
    if name not in factories:
        raise UserError(
            f"{blame(key)}: unknown {key} {name!r}. {suggest(name, factories)} A part of your own "
            "needs its file under `imports`."
        )
    options = options_of(kind, name, factories[name])
    spellings = {option.lower(): option for option in options}
    values = {}
    for word, value in choice.options.items():
        where = f"{blame(f'{key}.{word}')}: {key}.{word}"
        option = word if word in options else spellings.get(word)
        if option is None:
            hint = suggest(word, options) if options else "It has no options."
            if word in SET_ELSEWHERE and kind == ("norm" if word == "eps" else "optimizer"):
                hint = f"Set {SET_ELSEWHERE[word]}."
            raise UserError(f"{where} is not an option of {name}. {hint}")
        try:
            values[option] = read_option(options[option], value)
        except ValueError as error:
            given = "empty" if value is None else f"{value!r:.60}"
            raise UserError(f"{where} is {given}, but {error}.") from error
    for option, parameter in options.items():
        if parameter.default is parameter.empty and option not in values:
            raise UserError(
                f"{blame(key)}: {key}.{option} is missing, and {name} needs it. Add it."
            )
    return Choice(name, values, factories[name])
