"""Collect the statements that some definitions depend on, without running anything.

Where a file hides what it uses, as with `globals()`, all of that file counts.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator

from gpt.parts.modules import Module, Modules, Reference, changed_names
from gpt.parts.scopes import DEFINITIONS, Scope, bound_names, declared_globals, global_uses
from gpt.parts.syntax import Import, imports_in, walk_statements

DYNAMIC_LOOKUPS = {"globals", "sys.modules", "__subclasses__"}


class Reach:
    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self.statements: dict[Module, set[ast.stmt]] = defaultdict(set)
        self.imports: dict[Module, set[Import]] = defaultdict(set)
        self._seen: set[Reference] = set()

    def add_statement(self, module: Module, statement: ast.stmt) -> None:
        if statement not in self.statements[module]:
            self.statements[module].add(statement)
            for name, attributes in _used_globals(statement):
                self.add_global(Reference(module, name, attributes))

    def add_global(self, start: Reference) -> None:
        for reference in self.modules.follow(start):
            if reference in self._seen:
                continue
            self._seen.add(reference)
            module, name, attributes = reference
            words = {name, *attributes[:1], ".".join([name, *attributes[:1]])}
            if name in ("", "eval", "exec") or words & DYNAMIC_LOOKUPS:
                self.add_module(module)
            for statement in _writers(module, name):
                self.add_statement(module, statement)
            self.imports[module].update(module.imports[name], module.imports["*"])

    def add_module(self, module: Module) -> None:
        for statement in module.body:
            self.add_statement(module, statement)
        for name in list(module.imports):
            self.add_global(Reference(module, name))

    def text(self, module: Module) -> str:
        """What was reached in a module, with its functions and classes sorted by name."""
        imports = {line for found in self.imports[module] for line in found.lines(found.name)}
        reached = [s for s in module.body if s in self.statements[module]]
        reached.sort(key=lambda s: s.name if isinstance(s, DEFINITIONS) else "")
        return "\n".join([*sorted(imports), *map(_unparse, reached)])


_unparse = functools.lru_cache(2**12)(ast.unparse)


@functools.lru_cache(2**12)
def _used_globals(statement: ast.stmt) -> set[tuple[str, tuple[str, ...]]]:
    """An import inside a function is followed like one at the top of its file."""
    scope = Scope(hoisted={imported.name for imported in imports_in(statement, "")})
    return {(use.name, use.attributes) for use in global_uses(statement, scope)}


def _writers(module: Module, name: str) -> Iterator[ast.stmt]:
    """The statements that define or change a global, also through an alias or a function."""
    if name not in module.writers:
        return
    yield from module.writers[name]
    definitions = [statement for statement in module.body if isinstance(statement, DEFINITIONS)]
    setters = {d.name for d in definitions if name in _globals_changed_by_using(d)}
    aliases = {name}  # such as `inner`, after `inner = TABLE["a"]`
    for statement in module.body:
        if isinstance(statement, DEFINITIONS):  # only its decorators and bases run with the module
            run_now = [*statement.decorator_list, *getattr(statement, "bases", [])]
        else:
            run_now = [statement]
            if any(used in aliases for used, _ in _used_globals(statement)):
                aliases.update(bound_names(statement))
            if aliases & changed_names(statement):
                yield statement
        nodes = (node for part in run_now for node in ast.walk(part))
        if setters and any(isinstance(node, ast.Name) and node.id in setters for node in nodes):
            yield statement


@functools.lru_cache(2**12)
def _globals_changed_by_using(definition: ast.stmt) -> set[str]:
    """By calling it, if it is a function, or by deriving from it, if it is a class."""
    members = definition.body if isinstance(definition, ast.ClassDef) else []
    hooks = (member for member in members if getattr(member, "name", "") == "__init_subclass__")
    function = next(hooks, definition)
    if not isinstance(function, ast.FunctionDef):
        return set()
    inner = [node for statement in function.body for node in walk_statements(statement)]
    changed = {name for node in inner for name in changed_names(node)}
    if changed:
        changed -= {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        changed -= {name for statement in function.body for name in bound_names(statement)}
    return changed | declared_globals(function)
