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
# The kinds that are layers of the network. The others only affect how it is trained.
NETWORK_KINDS = ("norm", "feed_forward", "attention", "block", "embedding", "head", "positions")

Factory = Callable[..., Any]


class Choice(str):
    """A part's name. It compares as that text does, so check `options` too where they matter.

    Once the part has been looked up, `factory` is its class. That lets one process hold two
    versions of a part with the same name. The class is never stored or pickled.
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
        """Read a name, or a mapping that holds `name` and the options."""
        if isinstance(value, cls):
            return value
        options = dict(value) if isinstance(value, Mapping) else {"name": value}
        name = options.pop("name", None)
        if not isinstance(name, str):
            raise ValueError("should be a part's name, or {name: NAME, OPTION: VALUE}")
        return cls(name.lower(), options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Choice, (str(self), self.options)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def chosen(section: Any, kind: str) -> Choice:
    """The part of this kind that `config.model` or `config.train` names."""
    return getattr(section, PART_KEYS[kind].partition(".")[2])
