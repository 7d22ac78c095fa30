"""A module's top level, read without running it: what it imports, and what writes each global."""

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gpt.parts.code import Code, imported_module, is_users
from gpt.parts.scopes import bound_names

Sources = Callable[[str], tuple[str, bytes] | None]
"""From a module's name to its file and source, or None for one that is left as an import."""


@dataclass(frozen=True)
class Import:
    module: str
    item: str | None
    statement: str
    """With {} for the name that it gets."""


@dataclass(eq=False)
class Module:
    name: str
    file: str
    body: list[ast.stmt] = field(default_factory=list)
    imports: dict[str, list[Import]] = field(default_factory=lambda: defaultdict(list))
    starred: list[str] = field(default_factory=list)
    writers: dict[str, list[ast.stmt]] = field(default_factory=lambda: defaultdict(list))
    """The statements that define or change each global."""
    needs: list["Module"] = field(default_factory=list)


def users_sources(code: Code) -> Sources:
    modules = code.modules | {"": None}

    def source(module: str) -> tuple[str, bytes] | None:
        if module not in modules or (module and not is_users(module, modules)):
            return None
        file = modules[module]
        return (file, code.files[file]) if file else ("", b"")

    return source


def package_sources(files: Mapping[str, bytes]) -> Sources:
    """`files` are gptlab's, by paths such as gpt/model/norms.py."""

    def source(module: str) -> tuple[str, bytes] | None:
        stem = module.replace(".", "/")
        for file in (f"{stem}.py", f"{stem}/__init__.py"):
            if file in files:
                return file, files[file]
        return None

    return source


@functools.lru_cache(512)
def _statements(file: str, source: bytes) -> list[ast.stmt]:
    """Shared by all who read this file, so they have to copy a statement before they change it."""
    return list(_top_level(ast.parse(source, file).body))


def parse_module(name: str, file: str, source: bytes, sources: Sources) -> Module:
    module = Module(name, file)
    for statement in _statements(file, source):
        for node in ast.walk(statement):
            for bound, imported in _imports(node, file):
                if node is not statement and not sources(imported.module):
                    continue  # it stays where it is
                if bound == "*":
                    module.starred.append(imported.module)
                else:
                    module.imports[bound].append(imported)
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            module.body.append(statement)
            changed = (n for n in changed_names(statement) if n in module.writers)
            for written in {*bound_names(statement), *changed}:
                if not any(sources(i.module) for i in module.imports.get(written, [])):
                    module.writers[written].append(statement)
    return module


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """What an import of the module runs, and what only type checkers see."""
    for statement in body:
        test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
        if isinstance(statement, ast.If) and test.endswith("TYPE_CHECKING"):
            yield from statement.body
        elif test != "__name__ == '__main__'":
            yield statement


def _imports(node: ast.AST, file: str) -> Iterator[tuple[str, Import]]:
    if isinstance(node, ast.ImportFrom):
        module = imported_module(node, file)
        for alias in node.names:
            statement = f"from {module} import {alias.name} as {{}}"
            yield alias.asname or alias.name, Import(module, alias.name, statement)
    elif isinstance(node, ast.Import):
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, Import(module, None, f"import {module} as {{}}")
            if module != alias.name:
                yield module, Import(module, None, f"import {alias.name}")


def changed_names(statement: ast.stmt) -> Iterator[str]:
    """TABLE, for `TABLE[key] = value`, `TABLE.update(…)` or the decorator `@TABLE.add`."""
    targets: list[ast.expr] = []
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        calls = (d.func if isinstance(d, ast.Call) else d for d in statement.decorator_list)
        targets += [call for call in calls if isinstance(call, ast.Attribute)]
    else:
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(
                node.ctx, ast.Load
            ):
                targets.append(node)
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                targets += [call.func] if isinstance(call.func, ast.Attribute) else []
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            yield target.id
