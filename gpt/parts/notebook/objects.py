"""Tell the user's objects, which are copied, from a library's, which are imported."""

import inspect
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

# What Python and torch put into a class by themselves.
AUTOMATIC_MEMBERS = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__slotnames__", "__firstlineno__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__static_attributes__"),
    *("__dataclass_fields__", "__dataclass_params__", "__match_args__", "__orig_bases__"),
    *("__abstractmethods__", "_abc_impl", "_backward_cls"),
}


class CopyError(Exception):
    """Says why a part cannot be copied."""


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package in ("gpt", "torch", *sys.builtin_module_names):
        return True
    try:
        spec = find_spec(package) if package != "__main__" else None
    except ValueError:  # it was made in memory
        return False
    if spec is None:
        return False
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    is_standard = spec.origin == "frozen" or place.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or bool({"site-packages", "dist-packages"} & set(place.parts))


def is_users_function(value: object) -> bool:
    """A decorator may have copied its `__module__` from another, so its globals decide."""
    return isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__", ""))


def has_users_body(value: Any) -> bool:
    """Whether it is a function of the user's, perhaps inside a library's decorators."""
    return is_users_function(value) or (
        callable(value) and is_users_function(inspect.unwrap(value))
    )


def library_name(value: Any) -> tuple[str, str] | None:
    """The module and the name by which it can be imported, the most public first."""
    owner = getattr(value, "__self__", value)  # random.random is a method of a hidden object
    home = getattr(value, "__module__", None) or type(owner).__module__
    if not is_library(home) or is_users_function(value):
        return None
    words = home.split(".")
    modules = [".".join(words[:count]) for count in range(1, len(words) + 1)]
    if home == "torch._C._nn":
        modules.insert(0, "torch.nn.functional")
    for module in filter(None, map(sys.modules.get, modules)):
        name = getattr(value, "__name__", None)
        if isinstance(name, str) and getattr(module, name, None) is value:
            return module.__name__, name
        for name, candidate in list(vars(module).items()):
            if candidate is value and name != "_":  # which is a console's last result
                return module.__name__, name
    return None


def is_submodule(module: ModuleType, name: str) -> bool:
    full_name = f"{module.__name__}.{name}"
    return getattr(vars(module).get(name), "__name__", None) == full_name in sys.modules


def members(cls: type) -> dict[str, Any]:
    """What a class defines itself, the same whether or not it has been used."""
    found = {}
    for name, member in vars(cls).items():
        if name in AUTOMATIC_MEMBERS or isinstance(member, MemberDescriptorType):
            continue
        found[name] = _without_hook(member)
        if found[name] is not member:
            inherited = getattr(super(cls, cls), name, None)
            if found[name] is _without_hook(inherited):
                del found[name]
    return found


def _without_hook(member: Any) -> Any:
    """The first optimizer of a class wraps the `step` of that class for torch's profiler."""
    is_hooked = isinstance(member, FunctionType) and vars(member).get("hooked")
    return member.__wrapped__ if is_hooked else member
