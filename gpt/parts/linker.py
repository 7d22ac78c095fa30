"""Join some definitions, and all that they need from other modules, into one file.

Nothing else of those modules goes along, and neither do comments or docstrings. Names that would
clash are numbered.
"""

import ast
import builtins
import copy
import itertools
from collections.abc import Callable, Mapping

from gpt.parts.modules import Import, Module, Sources, parse_module
from gpt.parts.scopes import GlobalsRewriter
from gpt.parts.syntax import is_registration, without_docstrings


class Linker:
    def __init__(self, sources: Sources, stand_ins: Mapping[str, str] | None = None) -> None:
        """`stand_ins` replaces some definitions with others, by their dotted names."""
        self.sources, self.stand_ins = sources, stand_ins or {}
        self.modules: dict[str, Module] = {}
        self.names: dict[str, str] = {}
        self.import_lines: dict[str, None] = {}
        self.kept: dict[ast.stmt, ast.stmt] = {}

    def link(self, module: str, name: str) -> str:
        """Keep a module's global, and return what the file calls it."""
        found = self._follow(Import(module, name, f"from {module} import {name} as {{}}"))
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
        order: list[Module] = []
        seen = set()

        def visit(module: Module) -> None:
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

    def _module(self, name: str) -> Module | None:
        if name not in self.modules and (source := self.sources(name)):
            self.modules[name] = parse_module(name, *source, self.sources)
        return self.modules.get(name)

    def _follow(self, imported: Import) -> Module | str | None:
        dotted = ".".join(filter(None, [imported.module, imported.item]))
        if inner := self._module(dotted):
            return inner
        if imported.item and (module := self._module(imported.module)):
            return self._look_up(module, imported.item)
        name = self._name(dotted, dotted.rpartition(".")[2])
        line = imported.statement.format(name)
        self.import_lines[line.replace(f"import {name} as {name}", f"import {name}")] = None
        return name

    def _look_up(self, module: Module, name: str) -> Module | str | None:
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

    def _keep(self, module: Module, statement: ast.stmt, *, as_it_is: bool = False) -> None:
        def resolve(name: str, attributes: list[str]) -> tuple[str, int] | None:
            found, used = self._look_up(module, name), 0
            while isinstance(found, Module):
                if used == len(attributes):
                    raise LookupError(f"{module.name} uses the module {found.name} as a whole")
                outer = found
                found = self._follow(Import(outer.name, attributes[used], ""))
                used += 1
            if found is None:
                return None
            home = next(dotted for dotted, linked in self.names.items() if linked == found)
            module.needs += filter(None, [self.modules.get(home.rpartition(".")[0])])
            return found, used

        if statement not in self.kept:
            self.kept[statement] = statement  # it may refer to itself
            own = without_docstrings(copy.deepcopy(statement))
            own = own if as_it_is else without_registration(own)
            self.kept[statement] = GlobalsRewriter(resolve, self._is_linked(module)).visit(own)

    def _is_linked(self, module: Module) -> Callable[[str], bool]:
        """Whether an import inside a function gives way to the definitions that it names."""
        return lambda name: any(self.sources(i.module) for i in module.imports.get(name, []))


def without_registration(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        statement.decorator_list = [d for d in statement.decorator_list if not is_registration(d)]
    return statement
