"""A part's options are its further arguments, checked against their annotations."""

import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from gpt.config.choice import PART_KEYS, Factory
from gpt.config.values import as_json, whole_number
from gpt.errors import UserError

# What gptlab passes first, and what it passes by name to a part that asks for it.
LEADING = {"norm": ("width", "eps"), "optimizer": ("params",)}
OFFERED = {
    "optimizer": ("lr", "weight_decay", "config", "world"),
    "schedule": (),
    "init": (),
    "loss": (),
}
SET_ELSEWHERE = {
    "lr": "train.learning_rate",
    "weight_decay": "train.weight_decay",
    "eps": "model.norm_eps",
}
NOT_OPTIONS = ("device", "dtype")

_STRICTLY_FINITE = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
_WORDS = {"true": True, "false": False}

Option = inspect.Parameter


def options_of(kind: str, name: str, factory: Factory) -> dict[str, Option]:
    leading = LEADING.get(kind, ("config",))
    parameters = list(_parameters(factory))
    given = [p for p in parameters if p.kind <= p.VAR_POSITIONAL][: len(leading)]
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in given)
    # Otherwise `def __init__(self, width, power=1.0)` would get eps for its power.
    is_mixed_up = kind == "norm" and any(
        p.default is not p.empty and "eps" not in p.name.lower() for p in given[1:]
    )
    if not takes_any and (len(given) < len(leading) or is_mixed_up):
        raise UserError(
            f"The {kind} {name} is called with ({', '.join(leading)}) and then its options. Make "
            "those its first arguments."
        )
    passed = {*(p.name for p in given), *OFFERED.get(kind, ("layer",)), *NOT_OPTIONS}
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return {p.name: p for p in reversed(list(named)) if p.name not in passed}


def defaults_of(kind: str, name: str, factory: Factory) -> dict[str, Any]:
    """The options' defaults that JSON can hold, by their dotted keys."""
    defaults = {}
    for option in options_of(kind, name, factory).values():
        with suppress(ValueError):
            defaults[f"{PART_KEYS[kind]}.{option.name}"] = as_json(option.default)
    return defaults


def _parameters(factory: Factory) -> Iterator[inspect.Parameter]:
    """A constructor that takes `**options` also has the options of its base class."""
    signature = inspect.signature(factory)
    namespace = getattr(getattr(factory, "__init__", None), "__globals__", None)
    for parameter in signature.parameters.values():
        annotation = parameter.annotation
        if isinstance(annotation, str):  # as under `from __future__ import annotations`
            try:
                annotation = eval(annotation, namespace or getattr(factory, "__globals__", {}))
            except (NameError, AttributeError):  # a name that is there only for type checkers
                annotation = parameter.empty
        yield parameter.replace(annotation=annotation)
        if parameter.kind is parameter.VAR_KEYWORD and isinstance(factory, type):
            bases = [base for base in factory.__mro__[:-1] if "__init__" in vars(base)][1:2]
            inherited = [p for base in bases for p in _parameters(base)]
            yield from (
                p.replace(kind=p.KEYWORD_ONLY)
                for p in inherited
                if p.default is not p.empty and p.name not in signature.parameters
            )


def read_option(option: Option, value: Any) -> Any:
    """Raises ValueError with the rule that the value breaks. YAML has left it as text."""
    if isinstance(option.default, float) and math.isinf(option.default):
        with suppress(TypeError, ValueError):
            if float(str(value).lower().replace(".inf", "inf")) == option.default:
                return option.default
    annotation = option.annotation
    if annotation is option.empty:
        annotation = _like(option.default)
    elif annotation is int:
        annotation = Annotated[int, BeforeValidator(whole_number)]
    try:
        adapter = TypeAdapter(annotation, config=_STRICTLY_FINITE)
    except PydanticUserError:  # a dataclass or a model, which has a config of its own
        adapter = TypeAdapter(annotation)

    lower_case = value.lower() if isinstance(value, str) else value
    complaints = []
    for reading in (_guess(value), value, lower_case):
        try:
            return adapter.validate_python(reading)
        except ValidationError as error:
            complaints.append(error.errors()[0]["msg"])
    raise ValueError(complaints[0].removeprefix("Value error, ").removeprefix("Input "))


def _like(default: Any) -> Any:
    """The type of an option that has no annotation."""
    if isinstance(default, bool | float | str | tuple | list):
        return type(default)
    return int | float if isinstance(default, int) else Any


def _guess(value: Any) -> Any:
    """Turn text that looks like a number or a boolean into one."""
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            if abs(number(value)) < math.inf:
                return number(value)
    return _WORDS.get(value.lower(), value)
