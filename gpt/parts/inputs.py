"""What the user's code takes from outside its files: data, other modules and the environment."""

import ast
import functools
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gpt import files
from gpt.errors import USERS_PACKAGE
from gpt.parts.code import Code
from gpt.parts.definitions import Definitions
from gpt.parts.syntax import first_line_number, remove_docstrings_and_metrics, strings_in

INSTALLED = (sysconfig.get_path("stdlib"), "/proc/", "/sys/", "/etc/", "/usr/lib/")
# Compiled libraries and importlib open these without our seeing it, so naming one counts.
NAMED_SUFFIXES = (".safetensors", ".parquet", ".arrow", ".feather", ".h5", ".json", ".model", ".py")
# These differ between the processes of one run, or are secrets that do not affect it.
IGNORED_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|CUDA_VISIBLE_DEVICES|SLURM_.*"
    r"|OMP_NUM_THREADS|HOME|HF_TOKEN|.*_API_KEY"
)

Line = tuple[str, int]
"""A module of the user's, and a line in it."""

# By the package that the user's files run in: each file that they read, with the lines that did.
_reads: dict[str, set[tuple[Path, tuple[Line, ...]]]] = defaultdict(set)
_written: set[Path] = set()


@functools.cache
def watch_opened_files() -> None:
    sys.addaudithook(_note_opened_file)


def input_checksums(code: Code, definitions: Definitions, words: Iterable[str]) -> dict[str, str]:
    """By a file's full path, or by $NAME for a variable. `words` are the parts' text options."""
    words = {*words, *(word for tree in definitions.own_trees() for word in strings_in(tree))}
    # A module that `importlib` loads may register a part, though no import statement names it.
    homes = {str(getattr(part, "__module__", "")) for part in (code.parts or {}).values()}
    homes = {home for home in homes if not home.startswith(USERS_PACKAGE)}
    paths = {
        *files_read(code, definitions),
        *_files_named(code, words),
        *_outside_modules(definitions.outside_imports | homes),
    }
    paths -= {Path(origin).absolute() for origin in code.origins.values()}
    names = [*sorted(map(str, paths)), *sorted(_variables(definitions))]
    return {name: input_checksum(name) for name in names}


def input_checksum(name: str) -> str:
    if name.startswith("$"):
        content = repr(os.environ.get(name[1:]))
    elif not Path(name).is_file():
        return "missing"
    elif name.endswith(".py"):
        tree = ast.parse(Path(name).read_bytes())
        remove_docstrings_and_metrics(tree)
        content = ast.unparse(tree)
    else:
        return files.checksum(Path(name))
    return hashlib.sha256(content.encode()).hexdigest()


def has_read_files(code: Code) -> bool:
    return bool(_reads[code.package])


def files_read(code: Code, definitions: Definitions) -> Iterator[Path]:
    """The files that these definitions have read so far, except those that they also write."""

    def is_reached(line: Line) -> bool:
        module, number = line
        for statement in definitions.own_statements.get(module, ()):
            if first_line_number(statement) <= number <= (statement.end_lineno or 0):
                return True
        return False

    for path, lines in list(_reads[code.package]):
        if path not in _written and path.is_file() and all(map(is_reached, lines)):
            yield path


def _note_opened_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    package = ""
    lines = []
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        home, _, module = str(frame.f_globals.get("__name__")).partition(".")
        if home.startswith(USERS_PACKAGE):
            package = home
            lines.append((module, number))
        elif not lines and _opens_its_own_files(f"{home}.{module}"):
            return
    path = Path(os.fsdecode(arguments[0])).absolute()
    if package and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _written.add(path)
    elif package and not _is_installed(path):
        _reads[package].add((path, tuple(lines)))


def _opens_its_own_files(module: str) -> bool:
    """Imports, tracebacks and torch's compiler open files that are not the user's data."""
    return module.startswith(
        ("importlib._bootstrap", "linecache.", "torch._dynamo", "torch._inductor")
    )


def _is_installed(path: Path) -> bool:
    is_in_a_library = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_in_a_library or str(path).startswith(INSTALLED)


def _files_named(code: Code, words: Collection[str]) -> Iterator[Path]:
    folders = {Path(), *(Path(origin).parent for origin in code.origins.values())}
    for word in words:
        if word.lower().endswith(NAMED_SUFFIXES):
            paths = ((folder / os.path.expanduser(word)).absolute() for folder in folders)  # noqa: PTH111
            yield from (path for path in paths if os.path.isfile(path) and path not in _written)  # noqa: PTH113


def _outside_modules(names: Collection[str]) -> set[Path]:
    """The user's modules on Python's path, such as an editable install's, and what they import."""
    found: set[Path] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        module = sys.modules.get(name)
        path = Path(getattr(module, "__file__", None) or sysconfig.get_path("stdlib"))
        if name.partition(".")[0] in ("gpt", "__main__") or _is_installed(path) or path in found:
            continue
        found.add(path)
        for value in vars(module).values():
            is_module = isinstance(value, ModuleType)
            waiting.append(value.__name__ if is_module else str(getattr(value, "__module__", "")))
    return found


def _variables(definitions: Definitions) -> set[str]:
    """If the code reads the environment, its strings may be variables' names or their prefixes."""
    trees = list(definitions.own_trees())
    readers = [tree for tree in trees if re.search(r"\b(environ|getenv)\b", ast.unparse(tree))]
    if not readers:
        return set()
    names = {word for tree in readers for word in strings_in(tree)}
    names |= {word for tree in trees for word in strings_in(tree) if word.isupper()}
    prefixes = tuple(name for name in names if name.isupper() and name.endswith("_"))
    names |= {name for name in os.environ if name.startswith(prefixes)}
    names = {name for name in names if name.isidentifier() and name != "_"}
    return {f"${name}" for name in names if not IGNORED_VARIABLES.fullmatch(name)}
