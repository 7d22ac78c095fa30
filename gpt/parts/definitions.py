"""A run's code: the definitions that it can reach, in the user's files and in gptlab's."""

import ast
import functools
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from gpt.config.choice import PART_KEYS
from gpt.parts.code import Code, module_name
from gpt.parts.modules import (
    Module,
    Modules,
    Reference,
    changed_names,
    package_module,
    package_sources,
    users_sources,
)
from gpt.parts.reach import Reach
from gpt.parts.scopes import DEFINITIONS, bound_names
from gpt.parts.syntax import (
    called_name,
    imports_in,
    is_registration,
    remove_docstrings_and_metrics,
    strings_in,
)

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
    "gpt.optim.schedule.Schedule",
    "gpt.training.run._callbacks",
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
    """The same for gptlab's files."""
    own_statements: dict[str, set[ast.stmt]]
    """By module, without docstrings and calls of `log_metric`."""
    outside_imports: set[str]
    """The other modules that those statements import."""

    def own_trees(self) -> Iterator[ast.Module]:
        for statements in self.own_statements.values():
            yield from (ast.Module([statement], []) for statement in statements)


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
    """A part may make another by name, so a part that `words` or a string names counts too."""
    counted = {name: text for name, text in package.items() if not name.startswith(NOT_COUNTED)}
    users, ours = users_sources(code), package_sources(counted)
    modules = Modules(lambda name: users(name) or ours(name), remove_docstrings_and_metrics)
    reach = Reach(modules)
    own_modules = _load(modules, map(module_name, code.files))
    with_parts = [file for file, source in counted.items() if b"register(" in source]
    our_modules = _load(modules, map(package_module, with_parts))

    for entry_point in entry_points:
        home, _, name = entry_point.rpartition(".")
        for module in _load(modules, [home]):
            reach.add_global(Reference(module, name))
    _add_side_effects(reach, own_modules)
    if not _add_parts(reach, own_modules, own_parts):
        for module in own_modules:  # the name is computed, so any statement may register it
            reach.add_module(module)
    _add_parts(reach, our_modules, shipped_parts)

    statements = [statement for module in own_modules for statement in reach.statements[module]]
    words = {*words, *(word for statement in statements for word in strings_in(statement))}
    named_parts = {(kind, word) for kind in PART_KEYS for word in words}
    _add_parts(reach, own_modules + our_modules, named_parts)

    folders = {module.name.rpartition(".")[0] for module in reach.statements} - {"", "gpt"}
    _add_side_effects(reach, [*reach.statements, *_load(modules, sorted(folders))])

    imported = {name for module in own_modules for name in _imported_modules(reach, module)}
    return Definitions(
        own=_texts(reach, own_modules),
        package=_texts(reach, [m for m in reach.statements if m not in own_modules]),
        own_statements={module.name: reach.statements[module] for module in own_modules},
        outside_imports={name for name in imported if not modules.sources(name)},
    )


def _load(modules: Modules, names: Iterable[str]) -> list[Module]:
    return [module for module in map(modules.get, names) if module]


def _imported_modules(reach: Reach, module: Module) -> set[str]:
    imports = set(reach.imports[module])
    for statement in reach.statements[module]:
        imports.update(imports_in(statement, module.file))
    return {name for found in imports for name in (found.module, found.submodule) if name}


def _texts(reach: Reach, modules: list[Module]) -> dict[str, str]:
    """A module that only passes names on, as gpt/__init__.py does, is left out."""
    return {module.file: reach.text(module) for module in modules if reach.statements[module]}


def _add_parts(reach: Reach, modules: list[Module], wanted: Collection[PartName]) -> bool:
    """Add the statements that register these parts. Returns whether it found them all."""
    found = set()
    for module in modules:
        for statement in module.body:
            parts = _registered_parts(statement)
            if not parts.isdisjoint(wanted):
                reach.add_statement(module, statement)
                found |= parts
    return found >= set(wanted)


@functools.lru_cache(2**12)
def _registered_parts(statement: ast.stmt) -> set[PartName]:
    """Only those whose kind and name are written as constants."""
    parts = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and is_registration(node):
            keywords = sorted(node.keywords, key=lambda keyword: keyword.arg or "")  # kind, name
            match [*node.args, *(keyword.value for keyword in keywords)]:
                case [ast.Constant(str(kind)), ast.Constant(str(name))]:
                    parts.add((kind, name.lower()))
    return parts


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
    changed = changed_names(statement)
    if changed - module.writers.keys():
        return True
    return not changed and not any(bound_names(statement))
