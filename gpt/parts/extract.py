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
from gpt.parts.syntax import called_name

PARTS_FILE = "parts.py"


def link_parts(linker: Linker, parts: Parts, modules: Iterable[str]) -> list[str]:
    """Keep the parts' definitions. Returns the lines that register them.

    For a part that has no global name, such as a lambda, it keeps the statement in `modules` that
    registers it.
    """
    lines = []
    modules = list(modules)
    for (kind, name), factory in parts.items():
        try:
            home = _home(factory)
            if home:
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
    """One file that holds only the `wanted` parts of `code`, given by kind and name."""
    defined = run_code(code)
    parts = {key: defined[key] for key in wanted if key in defined}
    if not parts:
        return Code()
    linker = Linker(users_sources(code))
    lines = link_parts(linker, parts, map(module_name, code.files))
    return Code.of(file, linker.text("Parts for gptlab.", lines))


def _home(factory: Factory) -> tuple[str, str] | None:
    """The module and the global under which it can be found."""
    module = getattr(factory, "__module__", "")
    name = getattr(factory, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not factory:
        return None
    if module.startswith(USERS_PACKAGE):
        module = module.partition(".")[2]
    return module, name


def _registers(name: str, statement: ast.stmt) -> bool:
    nodes = list(ast.walk(statement))
    texts = {str(node.value).lower() for node in nodes if isinstance(node, ast.Constant)}
    return name in texts and "register" in map(called_name, nodes)
