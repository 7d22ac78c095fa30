"""Cut the parts that a config uses out of the files that define them."""

import ast
import sys
from collections.abc import Iterable
from functools import partial

from gpt.config.choice import Factory
from gpt.errors import USERS_PACKAGE, UserError
from gpt.model.registry import Parts
from gpt.parts.code import Code, module_name
from gpt.parts.importer import run_code
from gpt.parts.linker import Linker
from gpt.parts.modules import users_sources

PARTS_FILE = "parts.py"


def link_parts(linker: Linker, parts: Parts, modules: Iterable[str]) -> list[str]:
    """Keep their definitions. Returns the lines that register them.

    What has no name of its own, such as a lambda, is looked for in `modules`, by the part's name.
    """
    lines, modules = [], list(modules)
    for (kind, name), factory in parts.items():
        try:
            if home := _home(factory):
                linked = linker.link(*home)
                lines.append(f"{linker.link('gpt', 'register')}({kind!r}, {name!r})({linked})")
            elif not any(linker.link_statements(m, partial(_registers, name)) for m in modules):
                raise LookupError("it is not a class at the top level of a file")
        except LookupError as error:
            raise UserError(
                f"The {kind} {name} cannot be copied out of its file: {error}. Change that, and "
                "train again."
            ) from error
    return lines


def extract(code: Code, wanted: Iterable[tuple[str, str]], file: str = PARTS_FILE) -> Code:
    """One file with those of the wanted kinds and names that `code` defines, and nothing else."""
    defined = run_code(code)
    if not (parts := {key: defined[key] for key in wanted if key in defined}):
        return Code()
    linker = Linker(users_sources(code))
    lines = link_parts(linker, parts, map(module_name, code.files))
    return Code.of(file, linker.text("Parts for gptlab.", lines))


def _home(factory: Factory) -> tuple[str, str] | None:
    """The module and the global under which it can be found."""
    module, name = getattr(factory, "__module__", ""), getattr(factory, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not factory:
        return None
    return (module.partition(".")[2] if module.startswith(USERS_PACKAGE) else module), name


def _registers(name: str, statement: ast.stmt) -> bool:
    nodes = list(ast.walk(statement))
    texts = {str(node.value).lower() for node in nodes if isinstance(node, ast.Constant)}
    words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    return name in texts and bool(words & {"register", "NORMS"})
