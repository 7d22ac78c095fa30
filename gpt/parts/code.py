"""The user's Python files, read once, so that what runs is what is recorded."""

import ast
import hashlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from gpt import files
from gpt.errors import UserError, suggest
from gpt.model.registry import Parts
from gpt.parts.syntax import dotted, imports_in

MAX_FILES, MAX_BYTES = 200, 2**20
# A user's file may have one of these names, but importing the name still gives the real module.
RESERVED = {"gpt", "torch", *sys.stdlib_module_names}


@dataclass
class Code:
    """Files that import each other as if they lay in one folder."""

    files: dict[str, bytes] = field(default_factory=dict)
    """By their paths in that folder."""
    imports: tuple[str, ...] = ()
    """The files that the config lists. The others are imported by these."""
    origins: dict[str, str] = field(default_factory=dict)
    """Where each was read, for messages and tracebacks."""
    package: str = field(default="", init=False, compare=False)
    """The Python package in which `run_code` ran the files."""
    parts: Parts | None = field(default=None, init=False, compare=False)
    """The parts that the files registered. None until `run_code` has run them."""

    @classmethod
    def of(cls, name: str, source: str) -> "Code":
        return cls({name: source.encode()}, (name,), {name: name})

    @property
    def checksums(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.checksums.items())).encode()).hexdigest()[:12]

    @property
    def modules(self) -> dict[str, str | None]:
        """Each module's file, by the name that imports it. A plain folder has none."""
        folders = (parent for name in self.files for parent in Path(name).parents[:-1])
        plain: dict[str, str | None] = {".".join(folder.parts): None for folder in folders}
        return plain | {module_name(name): name for name in self.files}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the files only, since another process has to run them again."""
        return Code, (self.files, self.imports, self.origins)

    def __or__(self, other: "Code") -> "Code":
        for name in self.files.keys() & other.files.keys():
            if self.files[name] != other.files[name]:
                raise UserError(
                    f"{self.origins[name]} and {other.origins[name]} have the same name, and a run "
                    "keeps its code in one folder. Rename one."
                )
        imports = tuple(dict.fromkeys(self.imports + other.imports))
        return Code(self.files | other.files, imports, other.origins | self.origins)


def module_name(file: str) -> str:
    parts = Path(file).with_suffix("").parts
    if parts[-1] == "__init__" and len(parts) > 1:
        parts = parts[:-1]
    name = ".".join(part.replace(".", "_") for part in parts)
    return f"{name}_" if name in RESERVED else name


def is_users(module: str, modules: Iterable[str]) -> bool:
    package = module.partition(".")[0]
    return package in modules and package not in RESERVED


def read_code(paths: Iterable[Path], origin: object) -> Code:
    """These files, and every file in or below their folders that they import."""
    code = Code()
    for path in paths:
        if path.suffix != ".py" or not path.is_file():
            nearby = sorted(file.name for file in path.parent.glob("*.py"))
            hint = suggest(path.name, nearby) if nearby else "Give the path of a .py file."
            raise UserError(f"{origin}: imports names {path}, which is not a Python file. {hint}")
        code |= _read_with_imports(path)
    return code


def _read_with_imports(path: Path) -> Code:
    found: dict[str, bytes] = {}
    waiting = [path.name]
    while waiting:
        name = waiting.pop()
        if name in found:
            continue
        found[name] = files.head(path.parent / name, MAX_BYTES + 1)
        if len(found) > MAX_FILES or len(found[name]) > MAX_BYTES:
            raise UserError(
                f"{path} and what it imports are over the limit of {MAX_FILES} files of "
                "1 MiB each. Install most of it as a package."
            )
        waiting += _imported_files(found[name], name, path.parent)
    return Code(found, (path.name,), {name: str(path.parent / name) for name in found})


def _imported_files(source: bytes, name: str, folder: Path) -> Iterator[str]:
    try:
        tree = ast.parse(decode_source(source), folder / name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        where = "".join(traceback.format_exception_only(error)).rstrip()
        raise UserError(
            f"{folder / name} is not valid Python in UTF-8. Fix it.\n{where}"
        ) from error
    for imported in imports_in(tree, name):
        words = (imported.submodule or dotted(imported.module, imported.item)).split(".")
        if words[0] not in RESERVED:
            for count in range(1, len(words) + 1):
                stem = "/".join(words[:count])
                candidates = (f"{stem}.py", f"{stem}/__init__.py")
                yield from (file for file in candidates if (folder / file).is_file())
