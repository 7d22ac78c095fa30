"""Find the source that a function was compiled from.

A file may have been edited since, so a source counts only if it compiles to the function's code.
"""

import __future__

import ast
import copy
import functools
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import cast

from gpt.parts.notebook.objects import CopyError
from gpt.parts.syntax import first_line_number

Definition = ast.FunctionDef | ast.Lambda
# A line may have several lambdas, so each is given a line number of its own, from here on.
FIRST_LAMBDA_LINE = 10**6


def find_definition(function: FunctionType) -> ast.FunctionDef:
    """A lambda comes back as a `def`."""
    code = function.__code__
    wanted = _without_positions(code)
    flags = code.co_flags & __future__.annotations.compiler_flag
    for source in _sources(code.co_filename):
        nodes = [node for compiled, node in _definitions(source, flags) if compiled == wanted]
        if not nodes:
            continue
        node = min(nodes, key=lambda node: abs(first_line_number(node) - code.co_firstlineno))
        if isinstance(node, ast.FunctionDef):
            return copy.deepcopy(node)
        text = f"def function({ast.unparse(node.args)}): return {ast.unparse(node.body)}"
        return cast(ast.FunctionDef, ast.parse(text).body[0])
    if linecache.getlines(code.co_filename):
        raise CopyError(
            f"{code.co_filename} has been edited since {code.co_qualname} was defined, and Python "
            "still runs the old version until you restart it"
        )
    raise CopyError(f"Python has not kept the source of {code.co_qualname}, as happens with `exec`")


def _sources(file: str) -> Iterator[str]:
    yield "".join(linecache.getlines(file))
    linecache.checkcache(file)  # the module may have been reloaded
    yield "".join(linecache.getlines(file))

    # Code under a magic such as %%time has no file. It is a string in the cell.
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not shell:
        return
    for cell in reversed(list(linecache.cache)):
        source = "".join(linecache.getlines(cell))
        if "get_ipython().run_" in source:
            yield from map(shell.transform_cell, _magic_bodies(source))


def _magic_bodies(source: str) -> Iterator[str]:
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Call(
                    func=ast.Attribute(attr="run_cell_magic" | "run_line_magic"),
                    args=[*_, ast.Constant(value=str(body))],
                ):
                    yield body


@functools.lru_cache(32)
def _definitions(source: str, flags: int) -> list[tuple[CodeType, Definition]]:
    """Each function in the source, with what it compiles to."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return []
    nodes: dict[tuple[str, int], Definition] = {}
    for number, node in enumerate(ast.walk(tree), FIRST_LAMBDA_LINE):
        if isinstance(node, ast.Lambda):
            node.lineno, node.end_lineno = number, number + 1
            nodes["<lambda>", number] = node
        elif isinstance(node, ast.FunctionDef):
            nodes[node.name, first_line_number(node)] = node

    found = []
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    # Python compiles a file whole, and IPython a statement at a time. Their bytecodes differ.
    for body in [tree.body, *([statement] for statement in tree.body)]:
        with suppress(SyntaxError):
            module = compile(ast.Module(body, []), "<source>", "exec", flags, dont_inherit=True)
            for code in _inner_codes(module):
                key = code.co_name, code.co_firstlineno
                if key in nodes:
                    found.append((_without_positions(code), nodes[key]))
    return found


def _inner_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _inner_codes(constant)


def _without_positions(code: CodeType) -> CodeType:
    constants = [_without_positions(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=tuple(constants))
