"""Join some definitions, and all that they need from other modules, into one file.

Nothing else of those modules goes along, and neither do comments or docstrings. Names that would
clash are numbered.
"""

import ast
import builtins
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

from gpt.parts.modules import Module, Modules, Reference, Sources
from gpt.parts.scopes import rename_globals, unused_name
from gpt.parts.syntax import Import, dotted, imports_in, remove_docstrings, remove_registration


class Linker:
    def __init__(self, sources: Sources, stand_ins: Mapping[str, str] | None = None) -> None:
        """`stand_ins` replaces some definitions with others, by their dotted names."""
        self.modules = Modules(sources, remove_docstrings)
        self.stand_ins = stand_ins or {}
        self.names: dict[str, str] = {}
        """What the file calls each global, by its dotted name."""
        self.import_lines: set[str] = set()
        self.kept: dict[ast.stmt, ast.stmt] = {}
        """Each statement that goes into the file, and its renamed copy."""
        self.needs: dict[Module, list[Module]] = defaultdict(list)

    def link(self, module_name: str, name: str) -> str:
        """Keep a module's global, and return what the file calls it."""
        module = self.modules.get(module_name)
        if not module:
            return self._import(Import(name, module_name, name))
        linked = self._link(module, name, ())
        if not linked:
            raise LookupError(f"{module_name} defines no {name}")
        return linked[0]

    def link_statements(self, module_name: str, is_wanted: Callable[[ast.stmt], bool]) -> bool:
        """Keep statements with their registrations. Returns whether there were any."""
        module = self.modules.get(module_name)
        if not module:
            return False
        wanted = [statement for statement in module.body if is_wanted(statement)]
        for statement in wanted:
            self._keep(module, statement, keep_registration=True)
        return bool(wanted)

    def text(self, docstring: str, last_lines: list[str]) -> str:
        imports = "\n".join(sorted(self.import_lines))
        blocks = [f'"""{docstring}"""\n\nfrom __future__ import annotations\n\n{imports}']
        seen = set()

        def add(module: Module) -> None:
            if module not in seen:
                seen.add(module)
                for needed in self.needs[module]:
                    add(needed)
                blocks.extend(ast.unparse(self.kept[s]) for s in module.body if s in self.kept)

        for module in self.modules.loaded.values():
            add(module)
        return "\n\n\n".join([*blocks, "\n".join(last_lines)]).rstrip() + "\n"

    def _link(self, user: Module, name: str, attributes: tuple[str, ...]) -> tuple[str, int] | None:
        """Keep what a global of the module `user` stands for. Returns None for a builtin."""
        for module, item, remaining in self.modules.follow(Reference(user, name, attributes)):
            if not item:
                raise LookupError(f"{user.name} uses the module {module.name} as a whole")
            replaced_attributes = len(attributes) - len(remaining)
            stand_in = self.stand_ins.get(dotted(module.name, item))
            if stand_in:
                home, _, item = stand_in.rpartition(".")
                module = self.modules.get(home) or module
            if item in module.writers:
                linked = self._name(dotted(module.name, item), item)
                for statement in module.writers[item]:
                    self._keep(module, statement)
                self.needs[user].append(module)
                return linked, replaced_attributes
            imports = module.imports[item] or module.imports["*"]
            libraries = [found for found in imports if not self.modules.sources(found.module)]
            names = [self._import(found) for found in libraries]
            if module.imports[item] and imports[-1] in libraries:
                return names[-1], replaced_attributes
        return None

    def _import(self, imported: Import) -> str:
        name = imported.name
        if name != "*":
            name = self._name(dotted(imported.module, imported.item), name)
        self.import_lines.update(imported.lines(name))
        return name

    def _name(self, dotted_name: str, wanted: str) -> str:
        if dotted_name not in self.names:
            self.names[dotted_name] = unused_name(wanted, {*self.names.values(), *vars(builtins)})
        return self.names[dotted_name]

    def _keep(self, module: Module, statement: ast.stmt, keep_registration: bool = False) -> None:
        if statement not in self.kept:
            self.kept[statement] = copy.deepcopy(statement)
            if not keep_registration:
                remove_registration(self.kept[statement])
            # The definitions that these imports name are in the file, so the imports are dropped.
            hoisted = module.from_sources & {i.name for i in imports_in(statement, module.file)}
            rename_globals(self.kept[statement], functools.partial(self._link, module), hoisted)
