"""A run's code: the definitions that it can reach, in the user's files and in gptlab's."""

import ast
import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from gpt.parts.code import Code, module_name
from gpt.parts.modules import Module, changed_names, package_sources, users_sources
from gpt.parts.reach import DEFINITIONS, Reach, essence
from gpt.parts.scopes import bound_names
from gpt.parts.syntax import called_name, is_registration, registered_parts, strings_in

# These parts of gptlab read settings, fetch, check, save and report. They do not decide a result.
NOT_COUNTED = (
    "gpt/api.py",
    "gpt/config/",
    "gpt/console.py",
    "gpt/errors.py",
    "gpt/files.py",
    "gpt/parts/",
    "gpt/records/",
    "gpt/training/devices/",
    "gpt/training/checkpointing/",
    "gpt/training/loggers/",
    "gpt/training/compile_check.py",
    "gpt/training/spec.py",
    "gpt/training/signals.py",
)
# Where every run starts in the rest.
ENTRY_POINTS = (
    "gpt.model.build.build_model",
    "gpt.model.build.nudge",
    "gpt.training.trainer.Trainer",
)

# Functions with such names act on something, even where their result is only assigned.
ACTIONS = re.compile(r"^register_.*hook$|^set_|^patch|seed$")

PartName = tuple[str, str]
"""A kind and a name."""


@dataclass(frozen=True)
class Definitions:
    own: dict[str, str]
    """For each of the user's files, the text of what was reached in it."""
    package: dict[str, str]
    own_statements: dict[str, set[ast.stmt]]
    """By module."""
    outside_imports: set[str]
    """The modules that those import, and that are in neither set of files."""

    def own_trees(self) -> Iterator[ast.Module]:
        for statements in self.own_statements.values():
            yield from map(essence, statements)


def digest(texts: Mapping[str, str]) -> str:
    """Renaming a file does not change it."""
    return hashlib.sha256(repr(sorted(texts.values())).encode()).hexdigest()[:16]


def reachable_definitions(
    code: Code,
    package: Mapping[str, bytes],
    own_parts: Collection[PartName],
    shipped_parts: Collection[PartName],
    words: Collection[str] = (),
    entry_points: Collection[str] = ENTRY_POINTS,
) -> Definitions:
    """A part may make another by its name, so one that `words` or a string names counts too."""
    counted = {name: text for name, text in package.items() if not name.startswith(NOT_COUNTED)}
    users, ours = users_sources(code), package_sources(counted)
    reach = Reach(lambda name: users(name) or ours(name))
    own_modules = _modules(reach, code.files)
    have_parts = [name for name, text in counted.items() if b"register" in text or b"NORMS" in text]
    our_modules = _modules(reach, have_parts)

    for entry_point in entry_points:
        home, _, name = entry_point.rpartition(".")
        module = reach.module(home)
        if module:
            reach.add_global(module, name)
    _add_side_effects(reach, own_modules)
    if not _add_parts(reach, own_modules, own_parts):
        for module in own_modules:  # the name is computed, so any statement may register it
            reach.add_module(module)
    _add_parts(reach, our_modules, shipped_parts)

    statements = [statement for module in own_modules for statement in reach.statements[module]]
    words = {*words, *(word for statement in statements for word in strings_in(essence(statement)))}
    for modules in (own_modules, our_modules):
        registered = {part for _, _, parts in _registrations(modules) for part in parts}
        _add_parts(reach, modules, {(kind, name) for kind, name in registered if name in words})

    folders = {module.name.rpartition(".")[0] for module in reach.statements}
    loaded = filter(None, [*reach.statements, *map(reach.module, sorted(folders - {"", "gpt"}))])
    _add_side_effects(reach, list(loaded))

    reached = [module for module in reach.statements if module not in own_modules]
    imported = {name for module in own_modules for name in _imported_names(reach, module)}
    return Definitions(
        own=_texts(reach, own_modules),
        package=_texts(reach, reached),
        own_statements={module.name: reach.statements[module] for module in own_modules},
        outside_imports={name for name in imported if not reach.module(name)},
    )


def _modules(reach: Reach, files: Collection[str]) -> list[Module]:
    names = ("gpt" if file == "gpt/__init__.py" else module_name(file) for file in files)
    return [module for module in map(reach.module, names) if module]


def _imported_names(reach: Reach, module: Module) -> Iterator[str]:
    for _, imported in reach.imports[module]:
        yield imported.module
    for statement in reach.statements[module]:
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield node.module


def _texts(reach: Reach, modules: list[Module]) -> dict[str, str]:
    """A module that only passes names on, as gpt/__init__.py does, is left out."""
    return {module.file: reach.text(module) for module in modules if reach.statements[module]}


def _registrations(modules: list[Module]) -> Iterator[tuple[Module, ast.stmt, set[PartName]]]:
    for module in modules:
        for statement in module.body:
            yield module, statement, registered_parts(statement)


def _add_parts(reach: Reach, modules: list[Module], wanted: Collection[PartName]) -> bool:
    """Returns whether it found them all."""
    found = set()
    for module, statement, parts in _registrations(modules):
        if not parts.isdisjoint(wanted):
            reach.add_statement(module, statement)
            found |= parts
    return found >= set(wanted)


def _add_side_effects(reach: Reach, modules: list[Module]) -> None:
    for module in modules:
        for statement in module.body:
            if _has_side_effects(module, statement):
                reach.add_statement(module, statement)


def _has_side_effects(module: Module, statement: ast.stmt) -> bool:
    """Whether it may matter though nothing refers to it, as a patch to another module does."""
    if isinstance(statement, (*DEFINITIONS, ast.Assert)):
        return False
    if any(map(is_registration, ast.walk(statement))):
        return False
    if isinstance(statement, ast.Expr) and called_name(statement.value) in (None, "print"):
        return False
    if any(ACTIONS.search(called_name(node) or "") for node in ast.walk(statement)):
        return True
    changed = set(changed_names(statement))
    if changed - module.writers.keys():
        return True
    return not changed and not any(bound_names(statement))
