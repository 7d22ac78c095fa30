"""Remove from a syntax tree what has no effect on a run, and recognise registrations in it."""

import ast
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

Node = TypeVar("Node", bound=ast.AST)


def called_name(node: ast.AST) -> str | None:
    """The last word of what a call calls, such as `register` for `gpt.register(...)`."""
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def is_registration(node: ast.AST) -> bool:
    return called_name(node) == "register" and len(_arguments(node)) == 2


def registered_parts(statement: ast.stmt) -> set[tuple[str, str]]:
    """The kinds and names that a statement registers, where it spells them out."""
    parts = set()
    for call in filter(is_registration, ast.walk(statement)):
        match _arguments(call):
            case [ast.Constant(str(kind)), ast.Constant(str(name))]:
                parts.add((kind, name.lower()))
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef) and _names(statement, "NORMS"):
        parts |= {("norm", name) for name in strings_in(statement)}
    return parts


def strings_in(node: ast.AST) -> Iterator[str]:
    """Without the kinds and names of registrations."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not is_registration(node):
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def without_docstrings(tree: Node) -> Node:
    """Changes the tree in place. Any string that is a statement of its own counts as one."""
    return _without(tree, _is_docstring)


def without_docstrings_and_metrics(tree: Node) -> Node:
    """Changes the tree in place."""
    return _without(tree, lambda statement: _is_docstring(statement) or _only_logs(statement))


def _without(tree: Node, is_unwanted: Callable[[ast.stmt], bool]) -> Node:
    for node in list(ast.walk(tree)):
        for field in ("body", "orelse", "finalbody"):
            statements = getattr(node, field, None)
            if isinstance(statements, list) and statements:
                kept = [s for s in statements if not is_unwanted(s) and not isinstance(s, ast.Pass)]
                may_be_empty = field == "orelse" or isinstance(node, ast.Module)
                setattr(node, field, kept if kept or may_be_empty else [ast.Pass()])
    return tree


def _is_docstring(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


def _only_logs(statement: ast.stmt) -> bool:
    """A call of `log_metric`, or a block that holds nothing else. Its arguments may do more."""
    if isinstance(statement, ast.If | ast.For | ast.With):
        inner = [*statement.body, *getattr(statement, "orelse", [])]
        logs = all(map(_only_logs, inner))
    else:
        logs = isinstance(statement, ast.Expr) and called_name(statement.value) == "log_metric"
    return logs and not any(map(_has_an_effect, ast.walk(statement)))


def _has_an_effect(node: ast.AST) -> bool:
    """It assigns, works in place, or draws random numbers."""
    name = called_name(node) or ""
    return isinstance(node, ast.NamedExpr) or bool(re.search(r"[a-z]_$|^rand|dropout", name))


def _names(statement: ast.stmt, word: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == word for node in ast.walk(statement))


def _arguments(call: ast.AST) -> list[ast.expr]:
    assert isinstance(call, ast.Call)
    by_name = sorted(call.keywords, key=lambda keyword: keyword.arg or "")  # kind, then name
    return [*call.args, *(keyword.value for keyword in by_name)]
