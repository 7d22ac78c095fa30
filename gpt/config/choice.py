"""The value of a key that names a part: the part's name, with its options."""

from collections.abc import Callable, Mapping
from typing import Any, Self

# The key that chooses each kind of part.
PART_KEYS = {
    "norm": "model.norm_type",
    "feed_forward": "model.feed_forward",
    "attention": "model.attention",
    "block": "model.block",
    "embedding": "model.embedding",
    "head": "model.head",
    "positions": "model.positions",
    "init": "model.init",
    "loss": "train.loss",
    "optimizer": "train.optimizer",
    "schedule": "train.schedule",
}
# The kinds that decide what given weights compute. The others decide how weights come about.
NETWORK_KINDS = ("norm", "feed_forward", "attention", "block", "embedding", "head", "positions")

Factory = Callable[..., Any]


class Choice(str):
    """It compares with plain text by its name alone, and with another choice by its options too.

    Once bound, it carries the class that it stands for, so that two versions of one part can be in
    a process at once. That class is never stored or sent.
    """

    options: dict[str, Any]
    factory: Factory | None

    def __new__(
        cls, name: str, options: Mapping[str, Any] | None = None, factory: Factory | None = None
    ) -> Self:
        choice = super().__new__(cls, name)
        choice.options, choice.factory = dict(options or {}), factory
        return choice

    @classmethod
    def read(cls, value: Any) -> Self:
        """From a name, or from a mapping of `name` and the options."""
        if isinstance(value, cls):
            return value
        options = dict(value) if isinstance(value, Mapping) else {"name": value}
        if not isinstance(name := options.pop("name", None), str):
            raise ValueError("should be a part's name, or {name: NAME, OPTION: VALUE}")
        return cls(name.lower(), options)

    def __eq__(self, other: object) -> bool:
        has_other_options = isinstance(other, Choice) and other.options != self.options
        return super().__eq__(other) is True and not has_other_options

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Choice, (str(self), self.options)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def chosen(section: Any, kind: str) -> Choice:
    """The part of this kind that a model's or a training's settings name."""
    return getattr(section, PART_KEYS[kind].partition(".")[2])
