"""Refuse a part that depends on a notebook's patch to a library, such as `F.mish = my_mish`.

The copy of a part only imports the library, so in another process it would run without the patch.
"""

import inspect
import sys
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

from gpt.errors import USERS_PACKAGE, UserError
from gpt.model.registry import REGISTRY
from gpt.model.transformer import GPT
from gpt.parts.notebook.objects import CopyError, is_library, members


def refuse_patches(value: Any, attributes: Sequence[str] = ()) -> None:
    """Check a library's module, class or function, and the attributes that a part takes from it."""
    if isinstance(value, ModuleType) and is_library(value.__name__):
        if not attributes:
            _check_attributes(value.__name__, vars(value))
            return
        attribute = getattr(value, attributes[0], None)
        _check_attributes(value.__name__, {attributes[0]: attribute})
        refuse_patches(attribute, attributes[1:])
    elif isinstance(value, type) and is_library(value.__module__):
        for cls in value.__mro__:
            _check_attributes(cls.__qualname__, members(cls))
            for member in members(cls).values():
                _check_names_used_by(member)
    else:
        _check_names_used_by(value)


def refuse_patches_to_shipped_parts() -> None:
    """For a study, whose runs are processes of their own."""
    factories = [factory for of_kind in REGISTRY.values() for factory in of_kind.values()]
    for factory in [GPT, *factories]:
        try:
            refuse_patches(factory)
        except CopyError as error:
            raise UserError(
                f"A study cannot run gptlab's {factory.__name__} as it is here: {error}. Move the "
                "patch to a file under `imports`, or restart Python."
            ) from error


def _check_names_used_by(function: Any) -> None:
    """Look one call deep into a library: `nn.Mish.forward` uses `F.mish`, for example."""
    if not isinstance(function, FunctionType):
        return
    names = function.__code__.co_names
    scopes = [function.__globals__]
    for name in names:
        module = function.__globals__.get(name)
        if isinstance(module, ModuleType):
            scopes.append(vars(module))
    for scope in scopes:
        owner = scope.get("__name__", "")
        if is_library(owner):
            _check_attributes(owner, {name: scope[name] for name in names if name in scope})


def _check_attributes(owner: str, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if _is_from_notebook(value):
            raise CopyError(
                f"it uses {owner}.{name}, which your code has patched, and another process "
                "would not have that patch"
            )


def _is_from_notebook(value: Any) -> bool:
    """Whether a notebook, or a module of the user's that it imports, defined this value."""
    for attribute in ("__wrapped__", "__func__", "fget", "func"):  # wrappers, properties, partials
        inner = inspect.getattr_static(value, attribute, None)
        if inspect.ismemberdescriptor(inner) and not isinstance(value, type):
            inner = getattr(value, attribute, None)
        if callable(inner) and inner is not value and _is_from_notebook(inner):
            return True
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__", "")
    else:
        module = str((value if isinstance(value, type) else type(value)).__module__)
    if module.startswith(USERS_PACKAGE):  # a file under `imports`, which the run keeps
        return False
    return module in sys.modules and not is_library(module)
