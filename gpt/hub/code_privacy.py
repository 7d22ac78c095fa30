"""Remove local paths and unused dict entries from the syntax tree of code that is published."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator

from gpt.records.local_paths import LOCAL_PATH

# Functions and methods whose result contains their string arguments.
STRING_BUILDERS = {"str", "format", "join", "joinpath", "with_name", "Path", "PurePath"}
STRING_BUILDERS |= {"abspath", "normpath", "realpath", "expanduser", "expandvars"}
# Names that show that an expression is about files.
PATH_NAMES = {"Path", "PurePath", "path", "joinpath", "home", "cwd", "getcwd", "gettempdir"}
PATH_NAMES |= {"expanduser", "expandvars", "environ", "getenv", "__file__"}


def hide_paths(tree: ast.Module, is_private: Callable[[str], bool]) -> None:
    """Replace each private string, and the pieces from which the code builds a path."""
    assignments = _assignments(tree)
    pieces: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp | ast.AugAssign | ast.JoinedStr | ast.Call):
            operands = _all_operands(node, assignments)
            if _is_path(operands, is_private):
                pieces |= operands

    for node in ast.walk(tree):
        if not isinstance(node, ast.Constant) or not isinstance(node.value, str):
            continue
        if is_private(node.value):
            node.value = LOCAL_PATH
        elif node in pieces and any(map(str.isalnum, node.value)):
            # The slash in f"{folder}/log.txt" stays.
            node.value = f"/{LOCAL_PATH}" if node.value.startswith("/") else LOCAL_PATH
    for node in pieces:
        _merge_hidden_pieces(node)


def _identifier(node: ast.AST) -> str:
    """`root` for each of `root`, `self.root` and `settings["root"]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(key))):
            return key
    return ""


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _assignments(tree: ast.Module) -> dict[str, list[ast.expr]]:
    """The values that each identifier is given, in any scope."""
    values = defaultdict(list)
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign(targets=[target, *_], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                values[_identifier(target)].append(value)
            case ast.Dict():
                for key, value in zip(node.keys, node.values):
                    values[_text(key) if key else ""].append(value)
    values.pop("", None)
    return values


def _all_operands(start: ast.AST, assignments: dict[str, list[ast.expr]]) -> set[ast.AST]:
    """The expression, and all that could end up in its value if that is a string or a path."""
    found = set()
    waiting = [start]
    while waiting:
        node = waiting.pop()
        if node in found:
            continue
        found.add(node)
        waiting += assignments.get(_identifier(node), [])
        match node:
            case ast.BinOp(op=ast.Div() | ast.Add() | ast.Mod()):
                waiting += [node.left, node.right]
            case ast.AugAssign():
                waiting.append(ast.BinOp(node.target, node.op, node.value))
            case ast.IfExp():
                waiting += [node.body, node.orelse]
            case ast.Call():
                waiting.append(node.func)
                if _identifier(node.func) in STRING_BUILDERS:
                    waiting += node.args
            case ast.JoinedStr(values=items) | ast.List(elts=items) | ast.Tuple(elts=items):
                waiting += items
            case ast.Attribute() | ast.Subscript() | ast.Starred() | ast.FormattedValue():
                waiting.append(node.value)
    return found


def _is_path(operands: set[ast.AST], is_private: Callable[[str], bool]) -> bool:
    """Whether the operands are joined as a path, unlike those of f"{layer}/loss"."""
    is_about_files = False
    is_joined = False
    for node in operands:
        is_about_files |= _identifier(node) in PATH_NAMES or is_private(_text(node))
        match node:
            case ast.BinOp(op=ast.Div(), right=ast.Constant(value=str()) | ast.JoinedStr()):
                return True  # only a path can be divided by a string
            case ast.BinOp(op=ast.Div()) | ast.Attribute(attr="joinpath" | "sep"):
                is_joined = True
            case ast.Attribute(attr="join", value=ast.Name(id="path") | ast.Attribute(attr="path")):
                is_joined = True
            case ast.Call(args=[_, _, *_]) if _identifier(node.func) in STRING_BUILDERS:
                is_joined = True
            case ast.Constant(value=str(text)) if "/" in text or "\\" in text:
                is_joined = True
    return is_about_files and is_joined


def _merge_hidden_pieces(node: ast.AST) -> None:
    """Hidden pieces in a row become one, so that the path needs no folder that is missing."""
    if isinstance(node, ast.BinOp) and _text(node.right) == LOCAL_PATH:
        while isinstance(node.left, ast.BinOp) and _text(node.left.right) == LOCAL_PATH:
            node.left = node.left.left
    if isinstance(node, ast.Call) and _identifier(node.func) in ("join", "joinpath", "Path"):
        while [_text(argument) for argument in node.args[-2:]] == [LOCAL_PATH, LOCAL_PATH]:
            node.args.pop()


def drop_unused_entries(tree: ast.Module) -> None:
    """A global dict that is only read by constant keys loses the entries that are never read."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def prune(value: ast.expr, uses: list[ast.AST]) -> None:
        if not isinstance(value, ast.Dict) and not _is_dict_call(value):
            return
        reads: dict[object, list[ast.AST]] = defaultdict(list)
        writes: dict[ast.stmt, object] = {}
        for use in uses:
            lookup = parents[use]
            match lookup, parents.get(lookup):
                case (
                    ast.Subscript(slice=ast.Constant(value=key), ctx=ast.Store()),
                    ast.Assign(targets=[_]) as statement,
                ) if statement in tree.body:
                    writes[statement] = key
                case ast.Subscript(slice=ast.Constant(value=key)), _:
                    reads[key].append(lookup)
                case (
                    ast.Attribute(attr="get"),
                    ast.Call(args=[ast.Constant(value=key), *_]) as call,
                ):
                    reads[key].append(call)
                case ast.Compare(left=ast.Constant(value=key), ops=[ast.In() | ast.NotIn()]), _:
                    reads[key].append(lookup)
                case _:
                    return  # the code may read any entry
        unused_writes = [statement for statement, key in writes.items() if key not in reads]
        tree.body = [statement for statement in tree.body if statement not in unused_writes]
        for kept_key, entry in _keep_entries(value, set(reads)):
            prune(entry, reads[kept_key])

    for statement in list(tree.body):
        match statement:
            case (
                ast.Assign(targets=[ast.Name() as target], value=value)
                | ast.AnnAssign(target=ast.Name() as target, value=ast.expr() as value)
            ):
                prune(value, [use for use in _global_uses(tree, target.id) if use is not target])


def _is_dict_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "dict"


def _keep_entries(literal: ast.expr, keys: set[object]) -> list[tuple[object, ast.expr]]:
    """Delete the entries with any other constant key. Returns those with these keys."""
    if isinstance(literal, ast.Call):
        literal.keywords = [k for k in literal.keywords if k.arg is None or k.arg in keys]
        return [(keyword.arg, keyword.value) for keyword in literal.keywords if keyword.arg]
    assert isinstance(literal, ast.Dict)
    entries = [
        (key, value)
        for key, value in zip(literal.keys, literal.values)
        if not isinstance(key, ast.Constant) or key.value in keys
    ]
    literal.keys = [key for key, _ in entries]
    literal.values = [value for _, value in entries]
    return [(key.value, value) for key, value in entries if isinstance(key, ast.Constant)]


def _global_uses(node: ast.AST, name: str) -> Iterator[ast.AST]:
    """Where the name stands, except in the body of a function with a parameter of that name."""
    if isinstance(node, ast.Name) and node.id == name:
        yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.FunctionDef):
        parameters = [*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs]
        if name in (parameter.arg for parameter in parameters):
            children = [child for child in children if child not in node.body]
    for child in children:
        yield from _global_uses(child, name)
