"""Join some definitions, and all that they need from other modules, into one file.

Nothing else of those modules goes along, and neither do comments. Names that would clash are
numbered.
"""

import ast
import builtins
import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gpt.parts.code import imported_module
from gpt.parts.scopes import GlobalsRewriter, bound_names

Sources = Callable[[str], tuple[str, bytes] | None]
"""From a module's name to its file and source, or None for one that is left as an import."""


@dataclass(frozen=True)
class _Import:
    module: str
    item: str | None
    statement: str
    """With {} for the name that it gets."""


@dataclass(eq=False)
class _Module:
    name: str
    body: list[ast.stmt] = field(default_factory=list)
    imports: dict[str, list[_Import]] = field(default_factory=lambda: defaultdict(list))
    starred: list[str] = field(default_factory=list)
    writers: dict[str, list[ast.stmt]] = field(default_factory=lambda: defaultdict(list))
    """The statements that define or change each global."""
    needs: list["_Module"] = field(default_factory=list)


class Linker:
    def __init__(self, sources: Sources, stand_ins: Mapping[str, str] | None = None) -> None:
        """`stand_ins` replaces some definitions with others, by their dotted names."""
        self.sources, self.stand_ins = sources, stand_ins or {}
        self.modules: dict[str, _Module] = {}
        self.names: dict[str, str] = {}
        self.import_lines: dict[str, None] = {}
        self.kept: dict[ast.stmt, ast.stmt] = {}

    def link(self, module: str, name: str) -> str:
        """Keep a module's global, and return what the file calls it."""
        found = self._follow(_Import(module, name, f"from {module} import {name} as {{}}"))
        if not isinstance(found, str):
            raise LookupError(f"{module} defines no {name}")
        return found

    def link_statements(self, module: str, is_wanted: Callable[[ast.stmt], bool]) -> bool:
        """Keep statements for what they do. Returns whether there were any."""
        found = self._module(module)
        wanted = [statement for statement in found.body if is_wanted(statement)] if found else []
        for statement in wanted:
            self._keep(self.modules[module], statement, as_it_is=True)
        return bool(wanted)

    def text(self, docstring: str, last_lines: list[str]) -> str:
        order: list[_Module] = []
        seen = set()

        def visit(module: _Module) -> None:
            if module not in seen:
                seen.add(module)
                for needed in module.needs:
                    visit(needed)
                order.append(module)

        for module in self.modules.values():
            visit(module)
        kept = (self.kept[s] for module in order for s in module.body if s in self.kept)
        head = f'"""{docstring}"""\n\nfrom __future__ import annotations\n\n'
        blocks = [head + "\n".join(sorted(self.import_lines)), *map(ast.unparse, kept)]
        return "\n\n\n".join([*blocks, "\n".join(last_lines)]).rstrip() + "\n"

    def _module(self, name: str) -> _Module | None:
        if name not in self.modules and (source := self.sources(name)):
            self.modules[name] = _parse(name, *source, self.sources)
        return self.modules.get(name)

    def _follow(self, imported: _Import) -> _Module | str | None:
        dotted = ".".join(filter(None, [imported.module, imported.item]))
        if inner := self._module(dotted):
            return inner
        if imported.item and (module := self._module(imported.module)):
            return self._look_up(module, imported.item)
        name = self._name(dotted, dotted.rpartition(".")[2])
        line = imported.statement.format(name)
        self.import_lines[line.replace(f"import {name} as {name}", f"import {name}")] = None
        return name

    def _look_up(self, module: _Module, name: str) -> _Module | str | None:
        """A module that is being linked, or a name in the file. None for a builtin."""
        dotted = f"{module.name}.{name}"
        if dotted in self.stand_ins:
            return self.link(*self.stand_ins[dotted].rsplit(".", 1))
        if name in module.writers:
            linked = self._name(dotted, name)
            for statement in module.writers[name]:
                self._keep(module, statement)
            return linked
        for imported in module.imports.get(name, []):
            if not self.sources(imported.module):
                self._name(".".join(filter(None, [imported.module, imported.item])), name)
        found = [self._follow(imported) for imported in module.imports.get(name, [])]
        for starred in () if found else module.starred:
            if other := self._module(starred):
                found += filter(None, [self._look_up(other, name)])
            else:
                self.import_lines[f"from {starred} import *"] = None
        return found[-1] if found else None

    def _name(self, dotted: str, wanted: str) -> str:
        if dotted not in self.names:
            names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2)))
            taken = {*self.names.values(), *vars(builtins)}
            self.names[dotted] = next(name for name in names if name not in taken)
        return self.names[dotted]

    def _keep(self, module: _Module, statement: ast.stmt, *, as_it_is: bool = False) -> None:
        def resolve(name: str, attributes: list[str]) -> tuple[str, int] | None:
            found, used = self._look_up(module, name), 0
            while isinstance(found, _Module):
                if used == len(attributes):
                    raise LookupError(f"{module.name} uses the module {found.name} as a whole")
                outer = found
                found = self._follow(_Import(outer.name, attributes[used], ""))
                used += 1
            if found is None:
                return None
            home = next(dotted for dotted, linked in self.names.items() if linked == found)
            module.needs += filter(None, [self.modules.get(home.rpartition(".")[0])])
            return found, used

        if statement not in self.kept:
            self.kept[statement] = statement  # it may refer to itself
            own = copy.deepcopy(statement)
            own = own if as_it_is else without_registration(own)
            self.kept[statement] = GlobalsRewriter(resolve, self._is_linked(module)).visit(own)

    def _is_linked(self, module: _Module) -> Callable[[str], bool]:
        """Whether an import inside a function gives way to the definitions that it names."""
        return lambda name: any(self.sources(i.module) for i in module.imports.get(name, []))


def without_registration(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        statement.decorator_list = [d for d in statement.decorator_list if not _registers(d)]
    return statement


def _registers(decorator: ast.expr) -> bool:
    return (
        isinstance(decorator, ast.Call)
        and ast.unparse(decorator.func).rpartition(".")[2] == "register"
        and len(decorator.args) + len(decorator.keywords) == 2
    )


def _parse(name: str, file: str, source: bytes, sources: Sources) -> _Module:
    module = _Module(name)
    for statement in _top_level(ast.parse(source).body):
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
            changed = (n for n in _changed_names(statement) if n in module.writers)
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


def _imports(node: ast.AST, file: str) -> Iterator[tuple[str, _Import]]:
    if isinstance(node, ast.ImportFrom):
        module = imported_module(node, file)
        for alias in node.names:
            statement = f"from {module} import {alias.name} as {{}}"
            yield alias.asname or alias.name, _Import(module, alias.name, statement)
    elif isinstance(node, ast.Import):
        for alias in node.names:
            module = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or module, _Import(module, None, f"import {module} as {{}}")
            if module != alias.name:
                yield module, _Import(module, None, f"import {alias.name}")


def _changed_names(statement: ast.stmt) -> Iterator[str]:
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
