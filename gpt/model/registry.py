"""Every choice is a part. Ours and the user's are registered and made in the same way."""

import inspect
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from gpt.config import ModelConfig
from gpt.config.choice import PART_KEYS, Choice, Factory, chosen
from gpt.errors import UserError, suggest
from gpt.model.seeding import seeded

Registered = TypeVar("Registered", bound=Factory)
Parts = dict[tuple[str, str], Factory]
"""By kind and name."""

# gptlab's own parts, by kind and name.
REGISTRY: dict[str, dict[str, Factory]] = {kind: {} for kind in PART_KEYS}
# gptlab ships these classes of PyTorch's as parts.
TORCH_PARTS = {
    ("norm", "pytorch_layernorm"): nn.LayerNorm,
    ("norm", "pytorch_rmsnorm"): nn.RMSNorm,
    ("norm", "no_norm"): nn.Identity,
}
# The parts of a notebook or a script. Those of files under `imports` belong to their `Code`.
USERS_PARTS: Parts = {}
# Threads may each register a part under the same name, as the trials of a search do.
_thread = threading.local()
_importing: ContextVar[Parts | None] = ContextVar("importing", default=None)

# What `forward` gets after x, if it takes a second argument.
SECOND_ARGUMENTS = {"attention": "context", "block": "context", "positions": "positions"}


def register(kind: str, name: str) -> Callable[[Registered], Registered]:
    """Let configs choose the decorated class by `name`."""
    if kind not in PART_KEYS:
        raise UserError(f"register: {kind!r} is not a kind of part. {suggest(kind, PART_KEYS)}")
    if not re.fullmatch(r"[\w.+-]+", name):
        raise UserError(f"register: {name!r} should have only letters, digits and _ . + -.")
    name = name.lower()

    def add(factory: Registered) -> Registered:
        imported = _importing.get()
        if _is_shipped(kind, name, factory):
            REGISTRY[kind][name] = factory
        elif imported is None:
            USERS_PARTS[kind, name] = factory  # replaces the old part if a cell is run again
            if threading.current_thread() is not threading.main_thread():
                vars(_thread).setdefault("parts", {})[kind, name] = factory
        elif imported.setdefault((kind, name), factory) is not factory:
            raise UserError(f"Two parts are registered as the {kind} {name}. Rename one.")
        return factory

    return add


def _is_shipped(kind: str, name: str, factory: Factory) -> bool:
    """If one of our classes is registered a second time, a user is giving it another name."""
    if str(getattr(factory, "__module__", "")).startswith("gpt."):
        return all(factory not in parts.values() for parts in REGISTRY.values())
    return TORCH_PARTS.get((kind, name)) is factory


@contextmanager
def registering_into(parts: Parts | None) -> Iterator[None]:
    """Collect in `parts` what a user's file registers while it is imported."""
    token = _importing.set(parts)
    try:
        yield
    finally:
        _importing.reset(token)


def live_parts() -> Parts:
    """The parts of a notebook or a script. This thread's own win over those of other threads."""
    return USERS_PARTS | vars(_thread).get("parts", {})


def factory_of(kind: str, choice: Choice) -> Factory:
    return choice.factory or REGISTRY[kind].get(choice) or USERS_PARTS[kind, choice]


def is_ours(kind: str, choice: Choice) -> bool:
    return REGISTRY[kind].get(choice) is factory_of(kind, choice)


def instantiate(kind: str, choice: Choice, *arguments: Any, **offered: Any) -> Any:
    """Call a part with `arguments`, its options, and those of `offered` that it names."""
    factory = factory_of(kind, choice)
    named = inspect.signature(factory).parameters
    wanted = {name: value for name, value in offered.items() if name in named}
    return factory(*arguments, **wanted, **choice.options)


@dataclass
class Place:
    """Where in the model a part is being made, such as the second norm of the third block."""

    key: tuple[object, ...]
    layer: int | None = None
    made: Counter[str] = field(default_factory=Counter)


_place: ContextVar[Place | None] = ContextVar("place", default=None)


@contextmanager
def placed(place: Place) -> Iterator[None]:
    """Each place draws from a generator of its own, so swapping a part leaves the others alone."""
    token = _place.set(place)
    try:
        with seeded(*place.key):
            yield
    finally:
        _place.reset(token)


def current_layer() -> int | None:
    """The number, from 0, of the block that is being made."""
    place = _place.get()
    return place.layer if place else None


def make(kind: str, config: ModelConfig, width: int | None = None) -> nn.Module:
    """A new module of the part that the config names. A norm may have another `width`."""
    choice = chosen(config, kind)
    parent = _place.get() or Place((0,))
    number = parent.made[kind]
    parent.made[kind] += 1
    place = Place((*parent.key, kind, number), number if kind == "block" else parent.layer)
    arguments = (width or config.emb_dim, config.norm_eps) if kind == "norm" else (config,)
    with placed(place):
        module = instantiate(kind, choice, *arguments, layer=place.layer)
    if not isinstance(module, nn.Module):
        raise UserError(f"The {kind} {choice} is not a module. Derive it from torch.nn.Module.")

    vars(module)["_gptlab_kind"] = kind
    if kind in SECOND_ARGUMENTS and not _takes_second(module, SECOND_ARGUMENTS[kind]):
        module.register_forward_pre_hook(_only_x)
    return module


def kind_of(module: nn.Module) -> str | None:
    """The kind of part that `make` made this module as. None for any other module."""
    return vars(module).get("_gptlab_kind")


def _takes_second(module: nn.Module, name: str) -> bool:
    parameters = list(inspect.signature(module.forward).parameters.values())
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return True
    return any(
        p.kind is p.POSITIONAL_OR_KEYWORD and (p.name == name or p.default is p.empty)
        for p in parameters[1:2]
    )


def _only_x(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return arguments[:1]
