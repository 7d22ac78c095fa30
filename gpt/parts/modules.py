"""Read modules without running them, and follow a name through their imports."""

import ast
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpt.parts.code import Code, is_users
from gpt.parts.scopes import DEFINITIONS, bound_names
from gpt.parts.syntax import Import, dotted, imports_in

Sources = Callable[[str], tuple[str, bytes] | None]
"""From a module's name to its file and source. None for a library, which is not read."""
Simplify = Callable[[ast.Module], None]


def users_sources(code: Code) -> Sources:
    sources = {"": ("", b"")}  # the folder that holds the files, for relative imports
    for module, file in code.modules.items():
        if is_users(module, code.modules):
            sources[module] = (file, code.files[file]) if file else ("", b"")
    return sources.get


def package_sources(files: Mapping[str, bytes]) -> Sources:
    """`files` are gptlab's, by paths such as gpt/model/norms.py."""
    return {package_module(file): (file, source) for file, source in files.items()}.get


def package_module(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


class Module:
    def __init__(self, name: str, file: str, statements: list[ast.stmt], sources: Sources) -> None:
        self.name = name
        self.file = file
        self.body: list[ast.stmt] = []
        """Its top-level statements, except the imports."""
        self.imports: dict[str, list[Import]] = defaultdict(list)
        """By the name that they bind. Of those inside other statements, only imports of sources."""
        self.writers: dict[str, list[ast.stmt]] = defaultdict(list)
        """The statements that define or change each global."""
        self.from_sources: set[str] = set()
        """The names that it imports from modules whose source is read."""
        for statement in statements:
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            for imported in imports_in(statement, file):
                if sources(imported.module):
                    self.from_sources.add(imported.name)
                if sources(imported.module) or is_import:
                    self.imports[imported.name].append(imported)
            if not is_import:
                self.body.append(statement)
                changed = self.writers.keys() & changed_names(statement)
                for written in {*bound_names(statement), *changed} - self.from_sources:
                    self.writers[written].append(statement)


class Reference(NamedTuple):
    """A module's global, and the attributes after it. Without a name, it is the module itself."""

    module: Module
    name: str = ""
    attributes: tuple[str, ...] = ()


class Modules:
    def __init__(self, sources: Sources, simplify: Simplify) -> None:
        self.sources = sources
        self.simplify = simplify
        self.loaded: dict[str, Module] = {}

    def get(self, name: str) -> Module | None:
        source = self.sources(name)
        if source and name not in self.loaded:
            statements = _top_level(*source, self.simplify)
            self.loaded[name] = Module(name, source[0], statements, self.sources)
        return self.loaded.get(name)

    def follow(self, start: Reference) -> Iterator[Reference]:
        """`start`, and then each global that it may be imported from, the last import first."""
        waiting = [start]
        seen = set()
        while waiting:
            reference = waiting.pop()
            if reference not in seen:
                seen.add(reference)
                yield reference
                waiting += self._imported_from(*reference)

    def _imported_from(
        self, module: Module, name: str, attributes: tuple[str, ...]
    ) -> Iterator[Reference]:
        for imported in [*module.imports["*"], *module.imports[name]] if name else []:
            item = name if imported.item == "*" else imported.item
            path = [item, *attributes] if item else [*attributes]
            home = imported.module
            while path and self.sources(dotted(home, path[0])):  # a submodule
                home = dotted(home, path.pop(0))
            other = self.get(home)
            if other:
                yield Reference(other, path[0], tuple(path[1:])) if path else Reference(other)


@functools.lru_cache(512)
def _top_level(file: str, source: bytes, simplify: Simplify) -> list[ast.stmt]:
    """What an import runs, and what only type checkers see. Copy a statement to change it."""
    tree = ast.parse(source, file)
    simplify(tree)
    statements = []
    for statement in tree.body:
        test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
        if isinstance(statement, ast.If) and test.endswith("TYPE_CHECKING"):
            statements += statement.body
        elif test != "__name__ == '__main__'":
            statements.append(statement)
    return statements


@functools.lru_cache(2**12)
def changed_names(statement: ast.stmt) -> set[str]:
    """TABLE, for `TABLE[key] = value`, `TABLE.update(…)` or the decorator `@TABLE.add`."""
    targets: list[ast.expr] = []
    if isinstance(statement, DEFINITIONS):
        calls = (d.func if isinstance(d, ast.Call) else d for d in statement.decorator_list)
        targets += [call for call in calls if isinstance(call, ast.Attribute)]
    else:
        for node in ast.walk(statement):
            match node:
                case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                    targets.append(node)
                case ast.Expr(ast.Call(ast.Attribute() as method)):
                    targets.append(method)
    names = set()
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
    return names
