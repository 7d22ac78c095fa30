"""Small questions about syntax trees: what they import and register, and what has no effect."""

import ast
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Import(NamedTuple):
    name: str
    """The name that it binds, or * for `from module import *`."""
    module: str
    item: str = ""
    submodule: str = ""
    """`import a.b` binds the module a, and also loads the submodule a.b."""

    def lines(self, name: str) -> list[str]:
        """The statements that import the same thing as `name`."""
        line = f"from {self.module} import {self.item}" if self.item else f"import {self.module}"
        if name != (self.item or self.module):
            line += f" as {name}"
        return [line, f"import {self.submodule}"] if self.submodule else [line]


def dotted(*names: str) -> str:
    return ".".join(name for name in names if name)


def walk_statements(node: Any) -> Iterator[Any]:
    """Like `ast.walk`, but much faster, because it skips expressions."""
    yield node
    if not isinstance(node, ast.expr):
        for field in ("body", "handlers", "cases", "orelse", "finalbody"):
            for child in getattr(node, field, ()):
                yield from walk_statements(child)


def imports_in(tree: ast.AST, file: str) -> Iterator[Import]:
    """Relative imports are made absolute, from the path of the `file` that holds the tree."""
    for node in walk_statements(tree):
        if isinstance(node, ast.ImportFrom):
            folder = Path(file).parts[: -node.level] if node.level else ()
            module = dotted(*folder, node.module or "")
            for alias in node.names:
                yield Import(alias.asname or alias.name, module, alias.name)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                if alias.asname or alias.name == package:
                    yield Import(alias.asname or package, alias.name)
                else:
                    yield Import(package, package, submodule=alias.name)


def first_line_number(node: ast.stmt | ast.expr) -> int:
    """A definition starts at its first decorator."""
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])


def called_name(node: ast.AST) -> str | None:
    """The last word of what a call calls, such as `register` for `gpt.register(...)`."""
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def is_registration(node: Any) -> bool:
    return called_name(node) == "register" and len(node.args) + len(node.keywords) == 2


def strings_in(node: ast.AST) -> Iterator[str]:
    """Its string constants, except the kinds and names in calls of `register`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not is_registration(node):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def remove_registration(statement: ast.stmt) -> None:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        statement.decorator_list = [d for d in statement.decorator_list if not is_registration(d)]


def remove_docstrings(tree: ast.Module) -> None:
    """Any string that is a statement of its own counts as a docstring."""
    _remove(tree, _is_docstring)


def remove_docstrings_and_metrics(tree: ast.Module) -> None:
    _remove(tree, lambda statement: _is_docstring(statement) or _only_logs(statement))


def _remove(tree: ast.Module, is_unwanted: Callable[[ast.stmt], bool]) -> None:
    for node in walk_statements(tree):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(node, field, None)
            if block:
                block[:] = [s for s in block if not is_unwanted(s) and not isinstance(s, ast.Pass)]
                if not block and field != "orelse" and node is not tree:
                    block.append(ast.Pass())


def _is_docstring(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


def _only_logs(statement: ast.stmt) -> bool:
    """Whether it is a call of `log_metric`, or a block of such calls, and changes nothing."""
    if isinstance(statement, ast.If | ast.For | ast.With):
        inner = [*statement.body, *getattr(statement, "orelse", [])]
        logs = all(map(_only_logs, inner))
    else:
        logs = isinstance(statement, ast.Expr) and called_name(statement.value) == "log_metric"
    return logs and not any(map(_has_an_effect, ast.walk(statement)))


def _has_an_effect(node: ast.AST) -> bool:
    """Whether it assigns, works in place, or draws random numbers."""
    name = called_name(node) or ""
    return isinstance(node, ast.NamedExpr) or bool(re.search(r"[a-z]_$|^rand|dropout", name))
