"""Follow names through modules, to find the statements that some definitions depend on.

Nothing is run. Where a file hides what it uses, as with `globals()`, all of that file counts.
"""

import ast
import copy
import functools
from collections import defaultdict
from collections.abc import Iterator

from gpt.parts.modules import Import, Module, Sources, changed_names, parse_module
from gpt.parts.scopes import GlobalsRewriter, bound_names
from gpt.parts.syntax import without_docstrings_and_metrics

DYNAMIC_LOOKUPS = {"globals", "sys.modules", "__subclasses__"}
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

Reference = tuple[str, tuple[str, ...]]
"""A global, and the attributes that follow it."""


class Reach:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.modules: dict[str, Module | None] = {}
        self.statements: dict[Module, set[ast.stmt]] = defaultdict(set)
        self.imports: dict[Module, set[tuple[str, Import]]] = defaultdict(set)
        self._seen: set[tuple[Module, Reference]] = set()

    def module(self, name: str) -> Module | None:
        if name not in self.modules:
            source = self.sources(name)
            self.modules[name] = parse_module(name, *source, self.sources) if source else None
        return self.modules[name]

    def add_statement(self, module: Module, statement: ast.stmt) -> None:
        if statement not in self.statements[module]:
            self.statements[module].add(statement)
            for name, attributes in references(statement):
                self.add_global(module, name, attributes)

    def add_global(self, module: Module, name: str, attributes: tuple[str, ...] = ()) -> None:
        if (module, (name, attributes)) in self._seen:
            return
        self._seen.add((module, (name, attributes)))
        words = {name, *attributes[:1], ".".join([name, *attributes[:1]])}
        if name in ("eval", "exec") or words & DYNAMIC_LOOKUPS:
            self.add_module(module)
        for statement in _writers(module, name):
            self.add_statement(module, statement)
        for imported in module.imports.get(name, []):
            self.imports[module].add((name, imported))
            self._follow(imported.module, imported.item, attributes)
        for starred in module.starred:
            self.imports[module].add(("*", Import(starred, None, f"from {starred} import {{}}")))
            self._follow(starred, name, attributes)

    def add_module(self, module: Module) -> None:
        for statement in module.body:
            self.add_statement(module, statement)
        for name in list(module.imports):
            self.add_global(module, name)

    def text(self, module: Module) -> str:
        """What was reached in a module. The order of its functions and classes makes no change."""
        imports = sorted(_import_line(name, imported) for name, imported in self.imports[module])
        reached = [s for s in module.body if s in self.statements[module]]
        reached.sort(key=lambda s: s.name if isinstance(s, DEFINITIONS) else "")
        return "\n".join([*imports, *filter(None, map(_text, reached))])

    def _follow(self, name: str, item: str | None, attributes: tuple[str, ...]) -> None:
        inner = self.module(".".join(filter(None, [name, item])))
        outer = self.module(name)
        if inner and attributes:
            self._follow(inner.name, attributes[0], attributes[1:])
        elif inner:
            self.add_module(inner)
        elif outer and item:
            self.add_global(outer, item, attributes)


@functools.lru_cache(2**12)
def essence(statement: ast.stmt) -> ast.Module:
    """A copy without docstrings and metrics."""
    return without_docstrings_and_metrics(ast.Module([copy.deepcopy(statement)], []))


@functools.lru_cache(2**12)
def references(statement: ast.stmt) -> frozenset[Reference]:
    found = set()
    rewriter = GlobalsRewriter(
        lambda name, attributes: found.add((name, tuple(attributes))),
        is_hoisted=lambda name: True,  # an import inside a function is followed like any other
    )
    rewriter.visit(copy.deepcopy(essence(statement)))
    return frozenset(found)


@functools.lru_cache(2**12)
def _text(statement: ast.stmt) -> str:
    return ast.unparse(essence(statement))


def _import_line(name: str, imported: Import) -> str:
    return imported.statement.format(name).replace(f" {name} as {name}", f" {name}")


def _writers(module: Module, name: str) -> Iterator[ast.stmt]:
    """The statements that define or change a global, also by calling a function that does."""
    yield from module.writers.get(name, [])
    if name not in module.writers:
        return
    yield from _changes_through_aliases(module, name)
    setters = {
        definition.name
        for definition in module.body
        if isinstance(definition, DEFINITIONS) and name in _globals_changed_by_using(definition)
    }
    for statement in module.body if setters else ():
        parts: list[ast.AST] = [statement]
        if isinstance(statement, DEFINITIONS):  # only its decorators and bases run with the module
            parts = [*statement.decorator_list, *getattr(statement, "bases", [])]
        names = {getattr(node, "id", None) for part in parts for node in ast.walk(part)}
        if names & setters:
            yield statement


def _changes_through_aliases(module: Module, name: str) -> Iterator[ast.stmt]:
    """Such as the second of `inner = TABLE["a"]` and `inner["b"] = 1`."""
    aliases = {name}
    for statement in module.body:
        if not isinstance(statement, DEFINITIONS):
            if any(used in aliases for used, _ in references(statement)):
                aliases.update(bound_names(statement))
            if aliases.intersection(changed_names(statement)):
                yield statement


@functools.lru_cache(2**12)
def _globals_changed_by_using(definition: ast.stmt) -> set[str]:
    """By calling a function, or by deriving from a class."""
    members = definition.body if isinstance(definition, ast.ClassDef) else []
    hooks = (member for member in members if getattr(member, "name", "") == "__init_subclass__")
    function = next(hooks, definition)
    if not isinstance(function, ast.FunctionDef):
        return set()
    nodes = list(ast.walk(function))
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {name for statement in function.body for name in bound_names(statement)}
    inner = [node for node in nodes[1:] if isinstance(node, ast.stmt)]
    changed = {name for statement in inner for name in changed_names(statement)}
    return declared | (changed - own)
