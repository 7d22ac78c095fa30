"""Cut the parts that a config uses out of the files that define them."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import gpt
from gpt.config.choice import Factory
from gpt.errors import USERS_PACKAGE, UserError
from gpt.model.registry import Parts
from gpt.parts.code import Code, is_users, module_name
from gpt.parts.importer import run_code
from gpt.parts.linker import Linker, Sources

PARTS_FILE = "parts.py"


def users_sources(code: Code) -> Sources:
    modules = code.modules | {"": None}

    def source(module: str) -> tuple[str, bytes] | None:
        if module not in modules or (module and not is_users(module, modules)):
            return None
        file = modules[module]
        return (file, code.files[file]) if file else ("", b"")

    return source


def our_source(module: str) -> tuple[str, bytes] | None:
    if module.partition(".")[0] != "gpt":
        return None
    root, stem = Path(gpt.__file__).parents[1], module.replace(".", "/")
    paths = (file for file in (f"{stem}.py", f"{stem}/__init__.py") if (root / file).is_file())
    return next(((file, (root / file).read_bytes()) for file in paths), None)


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


def numbers_by_function(code: Code) -> dict[str, str]:
    """For each function and constant, a digest of its numbers, under a digest of all the rest.

    The defaults of constructors are left out, as they may be options that the config sets.
    """
    digests: dict[str, str] = {}
    for node in (
        node
        for source in code.files.values()
        for node in _pieces(_WithoutMetrics().visit(ast.parse(source)))
    ):
        if isinstance(node, ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
            node.args.defaults = [] if node.name == "__init__" else node.args.defaults
            node.args.kw_defaults = [] if node.name == "__init__" else node.args.kw_defaults
        numbers = []
        for constant in ast.walk(node):
            if isinstance(constant, ast.Constant) and isinstance(constant.value, int | float):
                numbers.append(float(constant.value))
                constant.value = 0
        key = _digest(ast.unparse(node))
        digests[key] = _digest(digests.get(key, "") + repr(numbers))
    return digests


class _WithoutMetrics(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_metric = ast.unparse(node.func).rpartition(".")[2] == "log_metric"
        return ast.Constant(None) if is_metric else self.generic_visit(node)


def _pieces(node: ast.Module | ast.ClassDef) -> Iterator[ast.stmt]:
    for statement in node.body:
        if isinstance(statement, ast.ClassDef):
            yield from _pieces(statement)
        elif isinstance(statement, ast.FunctionDef | ast.Assign | ast.AnnAssign):
            yield statement


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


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
