"""Write parts that were defined in a notebook or a script to a file, so that a run can keep them.

The file is made from the objects as they are now. Only the bodies of functions come from source
text, so it does not matter in which order the cells ran, or what was changed afterwards.
"""

import inspect
from collections.abc import Container
from types import FunctionType
from typing import Any

from gpt.errors import UserError, first_line
from gpt.model.registry import Parts
from gpt.parts.code import MAX_BYTES, Code
from gpt.parts.notebook.objects import CopyError, is_users_function, members
from gpt.parts.notebook.writer import Writer
from gpt.parts.scopes import unused_name


def write_down(parts: Parts, taken: Container[str] = ()) -> Code:
    """One file that registers these parts, under a file name that is not `taken`."""
    writer = Writer()
    registrations = []
    for (kind, name), factory in parts.items():
        try:
            registrations.append(f"gpt.register({kind!r}, {name!r})({writer.add(factory)})")
            _check_copy(writer.text(), writer.definitions)
        except CopyError as error:
            raise UserError(
                f"A run keeps a copy of its parts, and none can be made of the {kind} {name}: "
                f"{error}. Change that, or put the part in a .py file and list that under "
                "`imports`."
            ) from error
    file = unused_name("notebook_parts", taken, suffix=".py")
    return Code.of(file, writer.text() + "\n\n" + "\n".join(registrations) + "\n")


def _check_copy(text: str, originals: dict[str, Any]) -> None:
    """Run the copy, and compare its classes and functions with the originals of the same names."""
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
