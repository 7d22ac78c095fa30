"""Write down parts that were defined in a notebook or a script, so that a run can keep them."""

import ast
import inspect
import linecache
import sys
import sysconfig
from types import FunctionType, ModuleType
from typing import Any

from gpt.model.registry import Parts
from gpt.parts.code import Code
from gpt.parts.linker import without_registration
from gpt.parts.scopes import GlobalsRewriter

NOTEBOOK_FILE = "notebook_parts.py"
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def write_down(parts: Parts) -> Code | None:
    """None if they use more than definitions, imports and plain constants, or have no source.

    A cell can be edited after it has run, so the caller has to check what the result computes.
    """
    statements: dict[str, str] = {}
    lines = []
    try:
        for (kind, name), factory in parts.items():
            _write(own_name := getattr(factory, "__name__", ""), factory, statements)
            lines.append(f"gpt.register({kind!r}, {name!r})({own_name})")
        source = "\n\n\n".join(["import gpt", *statements.values(), "\n".join(lines)]) + "\n"
        ast.parse(source)
    except (LookupError, SyntaxError, ValueError):
        return None
    return Code.of(NOTEBOOK_FILE, source)


def _write(name: str, value: Any, statements: dict[str, str]) -> None:
    """Add the statement that gives `name` its value, after those that it needs."""
    if name in statements or name == "gpt":
        return
    if isinstance(value, ModuleType) and _is_installed(value.__name__):
        statement = f"import {value.__name__} as {name}"
    elif not (inspect.isclass(value) or inspect.isroutine(value)):
        statement = f"{name} = {ast.literal_eval(repr(value))!r}"
        if ast.literal_eval(repr(value)) != value:
            raise ValueError(name)
    elif _is_installed(value.__module__):
        statement = f"from {value.__module__} import {value.__name__} as {name}"
    else:
        statements[name] = ""  # it may refer to itself
        definition, namespace = _definition(value)

        def need(word: str, attributes: list[str]) -> None:
            if word in namespace and word not in (value.__name__, "__name__"):
                _write(word, namespace[word], statements)

        statement = ast.unparse(GlobalsRewriter(need).visit(without_registration(definition)))
        statement += f"\n\n\n{name} = {value.__name__}" if name != value.__name__ else ""
        del statements[name]
    statements[name] = statement.replace(f"import {name} as {name}", f"import {name}")


def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_known = module.partition(".")[0] in {"gpt", "torch", *sys.stdlib_module_names}
    return module != "__main__" and (is_known or file.startswith(INSTALLED))


def _definition(value: Any) -> tuple[ast.stmt, dict[str, Any]]:
    """Its statement and its globals. Only a function knows which cell it is from."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    for function in (inspect.unwrap(m) for m in members if isinstance(m, FunctionType)):
        file, line = function.__code__.co_filename, function.__code__.co_firstlineno
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__:
                first = min(part.lineno for part in [node, *node.decorator_list])
                if first <= line <= (node.end_lineno or 0):
                    return node, function.__globals__
    raise LookupError(value)
