"""Run the user's files from memory, in a package of their own.

Python's own import will not do. It keeps the first version of a file that it saw, cannot hold two
versions at once, and may use stale bytecode for a file that was edited within the same second.
"""

import builtins
import itertools
import linecache
import sys
from collections.abc import Mapping, Sequence
from importlib.util import decode_source, resolve_name
from types import ModuleType
from typing import Any

from gpt.errors import USERS_PACKAGE
from gpt.model.registry import Parts, registering_into
from gpt.model.seeding import seeded
from gpt.parts.code import Code, is_users, module_name
from gpt.parts.inputs import watch_opened_files

_numbers = itertools.count()


def run_code(code: Code) -> Parts:
    """Returns the parts that it registers. Each Code is run once."""
    if code.parts is None:
        importer = _Importer(code)
        code.package = importer.package
        if code.files:
            watch_opened_files()
        with seeded("imports"):  # so that every rank draws the same random numbers
            for file in code.imports:
                importer.load(module_name(file))
        code.parts = dict(importer.parts)
    return code.parts


class _Importer:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.modules = code.modules
        self.parts: Parts = {}
        self.package = f"{USERS_PACKAGE}{next(_numbers)}"
        self.builtins = vars(builtins) | {"__import__": self.import_}

    def load(self, name: str) -> ModuleType:
        full_name = f"{self.package}.{name}".rstrip(".")
        outer, _, last = name.rpartition(".")
        parent = self.load(outer) if name else None
        if full_name in sys.modules:
            return sys.modules[full_name]
        if name and name not in self.modules:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

        module = sys.modules[full_name] = ModuleType(full_name)
        file = self.modules.get(name)
        if file:
            source = decode_source(self.code.files[file])
            path = self.code.origins[file]
            # Tracebacks then show what ran, whatever the file holds by now.
            linecache.cache[path] = (len(source), None, source.splitlines(True), path)
            is_package = file.endswith("/__init__.py")
            package = full_name if is_package else full_name.rpartition(".")[0]
            vars(module).update(__file__=path, __package__=package, __builtins__=self.builtins)
            with registering_into(self.parts):
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        if parent:
            setattr(parent, last, module)
        return module

    def import_(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level and globals:
            name = resolve_name("." * level + name, globals["__package__"]).partition(".")[2]
        elif not is_users(name, self.modules):
            with registering_into(None):  # a library runs only once, so its parts are global
                return __import__(name, globals, locals, fromlist, level)
        module = self.load(name)
        for inner in (f"{name}.{item}".lstrip(".") for item in fromlist or ()):
            if inner in self.modules:
                self.load(inner)
        return module if fromlist else self.load(name.partition(".")[0])
