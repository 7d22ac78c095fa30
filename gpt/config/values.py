"""The types of the values in a config. Each accepts the usual ways of typing such a value."""

import json
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
)
from pydantic_core import to_json

from gpt.config.choice import Choice


class Section(BaseModel):
    """A frozen group of settings. The docstring under a key is its entry in docs/settings.md."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    def __eq__(self, other: object) -> bool:
        """A `Choice` compares by name only, so the parts' options are compared here."""
        if not isinstance(other, Section):
            return NotImplemented
        return super().__eq__(other) and self._part_options() == other._part_options()

    def _part_options(self) -> dict[str, dict[str, Any]]:
        return {key: value.options for key, value in self if isinstance(value, Choice)}


def whole_number(value: Any) -> int:
    """Read 3.2e9 and 3_200_000_000 alike."""
    try:
        number = Decimal(str(value))
        if number.adjusted() < 18 and number == number.to_integral_value():
            return int(number)
    except (InvalidOperation, OverflowError):
        pass
    raise ValueError("should be a whole number below 1e18, such as 1000, 1_000 or 1e3")


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _word_or_count(word: str, example: str) -> BeforeValidator:
    def read(value: Any) -> Any:
        try:
            return word if _lower(value) == word else TypeAdapter(Count).validate_python(value)
        except ValueError:
            rule = f"should be {word} or a positive whole number, such as {example}"
            raise ValueError(rule) from None

    return BeforeValidator(read)


def _switch(value: Any) -> Any:
    try:
        return "auto" if _lower(value) == "auto" else TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("should be auto, true or false") from None


def as_json(value: Any) -> Any:
    """Infinity becomes text, as JSON has none. Raises ValueError for what JSON cannot hold."""
    return json.loads(to_json(value, inf_nan_mode="strings"))


def _write_choice(choice: Choice) -> Any:
    name = str(choice)
    return {"name": name, **as_json(choice.options)} if choice.options else name


def _read_datasets(value: Any) -> str | tuple[tuple[str, float], ...]:
    if isinstance(value, str) and value:
        return value
    with suppress(ValueError, TypeError):
        mapping = dict(value) if isinstance(value, tuple) else value
        weights = TypeAdapter(dict[Name, Weight]).validate_python(mapping)
        if sum(weights.values()) > 0:
            return tuple(weights.items()) if len(weights) > 1 else next(iter(weights))
    raise ValueError("should be a name, or names with their weights, as in {fineweb: 3, wiki: 1}")


def _write_datasets(value: Any) -> Any:
    return value if isinstance(value, str) else dict(value)


def _listed(value: Any) -> Any:
    if value is None:
        return ()
    return [value] if isinstance(value, str | int) else value


AnyCase = BeforeValidator(_lower)
Part = Annotated[Choice, PlainValidator(Choice.read), PlainSerializer(_write_choice)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]
Count = Annotated[int, Field(gt=0), BeforeValidator(whole_number)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
Budget = Annotated[Literal["chinchilla"] | int, _word_or_count("chinchilla", "3.2e9")]
CountOrAuto = Annotated[Literal["auto"] | int, _word_or_count("auto", "12")]
Switch = Annotated[Literal["auto"] | bool, BeforeValidator(_switch)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed), PlainSerializer(list)]
Steps = Annotated[tuple[Count, ...], BeforeValidator(_listed), PlainSerializer(list)]
Weight = Annotated[float, Field(ge=0, le=1e18)]
Datasets = Annotated[
    str | tuple[tuple[str, float], ...],
    PlainValidator(_read_datasets),
    PlainSerializer(_write_datasets),
]
