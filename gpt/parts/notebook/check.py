"""Run a copy, and compare its classes and functions with those that it was made from."""

import inspect
from types import FunctionType
from typing import Any

from gpt.errors import first_line
from gpt.parts.code import MAX_BYTES
from gpt.parts.notebook.objects import CopyError, is_users_function, members


def check_copy(text: str, originals: dict[str, Any]) -> None:
    """`originals` are by their names in the text."""
    if len(text.encode()) > MAX_BYTES:
        raise CopyError("the values that it uses take over 1 MiB, so it should read them from disk")
    copies = {"__name__": "__main__"}
    try:
        exec(text, copies)
    except Exception as error:
        raise CopyError(f"its copy does not run ({first_line(error)})") from error
    for name, original in originals.items():
        ours, theirs = _outline(name, original), _outline(name, copies[name])
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                raise CopyError(
                    f"a library wrapped or changed {key} after its definition, in a way that only "
                    "a decorator on the `def` could repeat"
                )


def _outline(name: str, value: Any) -> dict[str, object]:
    if not isinstance(value, type):
        return {name: _layers(value)}
    return {f"{name}.{key}": _layers(member) for key, member in members(value).items()}


def _layers(value: Any) -> list[object]:
    """A function and its wrappers, from the outside in. For a plain value, the value."""
    layer: object = None
    if is_users_function(value):
        layer = list(inspect.signature(value, follow_wrapped=False).parameters)
    elif isinstance(value, FunctionType):
        layer = value.__code__.co_name
    elif type(value) in (bool, int, float, str):
        layer = repr(value)
    if isinstance(value, property):
        return _layers(value.fget)
    is_wrapper = hasattr(value, "__wrapped__")
    return [layer, *(_layers(value.__wrapped__) if is_wrapper else [])]
