"""Write values that are neither classes nor functions of the user's."""

import copyreg
import functools
import math
import sys
from pathlib import Path
from types import FunctionType, NoneType
from typing import TYPE_CHECKING, Any

import torch

from gpt.parts.code import MAX_BYTES
from gpt.parts.notebook.objects import CopyError, has_users_body

if TYPE_CHECKING:
    from gpt.parts.notebook.writer import Writer


def inline_expression(value: Any, writer: "Writer") -> str | None:
    """None for a value that needs statements of its own."""
    kind = type(value)
    write = writer.expression
    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if kind in (NoneType, bool, int, float, complex, str, bytes) or value is Ellipsis:
        return repr(value)
    if value is NoneType:
        return "type(None)"
    if kind is list:
        return f"[{', '.join(map(write, value))}]"
    if kind is tuple:
        items = ", ".join(map(write, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if kind in (set, frozenset):
        return f"{kind.__name__}([{', '.join(sorted(map(write, value)))}])"
    if kind is dict:
        return "{" + ", ".join(f"{write(key)}: {write(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Path):
        return call(Path, writer, str(value))
    if kind in (staticmethod, classmethod):
        return call(kind, writer, value.__func__)
    if kind is functools.partial:
        return call(kind, writer, value.func, *value.args, **value.keywords)
    if kind is torch.Tensor:
        return _tensor(value, writer)
    if kind is FunctionType and "." in value.__qualname__ and not has_users_body(value):
        owner, _, method = value.__qualname__.rpartition(".")  # as in nn.LayerNorm.forward
        cls = getattr(sys.modules[value.__module__], owner, None)
        return f"{write(cls)}.{method}" if getattr(cls, method, None) is value else None
    return None


def call(function: Any, writer: "Writer", /, *arguments: Any, **keywords: Any) -> str:
    words = [writer.expression(argument) for argument in arguments]
    words += [f"{name}={writer.expression(argument)}" for name, argument in keywords.items()]
    return f"{writer.expression(function)}({', '.join(words)})"


def object_statements(name: str, value: Any, writer: "Writer") -> list[str]:
    """Rebuild it by the steps that it gives to `pickle` and `copy`."""
    reduce = copyreg.dispatch_table.get(type(value))
    steps = reduce(value) if reduce else value.__reduce_ex__(4)
    if not isinstance(steps, tuple):
        raise TypeError("it can only be looked up by name")
    padded: list[Any] = [*steps, None, None, None]
    function, arguments, state, items, pairs = padded[:5]

    write = writer.expression
    statements = [f"{name} = {call(function, writer, *arguments)}"]
    if state is not None:
        method = "__setstate__" if hasattr(value, "__setstate__") else "__dict__.update"
        statements.append(f"{name}.{method}({write(state)})")
    statements += [f"{name}.append({write(item)})" for item in items or ()]
    statements += [f"{name}[{write(key)}] = {write(item)}" for key, item in pairs or ()]
    return statements


def _tensor(tensor: torch.Tensor, writer: "Writer") -> str:
    if tensor.numel() > MAX_BYTES:
        raise CopyError("it uses a tensor of over 1 MiB, which it should read from disk")
    options: dict[str, Any] = {"dtype": tensor.dtype}
    if tensor.device.type != "cpu":
        options["device"] = str(tensor.device)
    if tensor.requires_grad:
        options["requires_grad"] = True
    text = call(torch.tensor, writer, tensor.tolist(), **options)
    return text if tensor.numel() else f"{text}.reshape({tuple(tensor.shape)})"
