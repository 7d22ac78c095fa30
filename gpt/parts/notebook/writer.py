"""Write live objects as the statements of one file."""

import builtins
import keyword
from types import ModuleType
from typing import Any

from gpt.parts.notebook.definitions import class_statement, function_statements
from gpt.parts.notebook.objects import CopyError, has_users_body, is_library, library_name
from gpt.parts.notebook.patches import refuse_patches
from gpt.parts.notebook.values import inline_expression, object_statements
from gpt.parts.scopes import unused_name
from gpt.parts.syntax import Import

Key = tuple[str, int]
"""What the user's code calls an object, and the object's id."""


class Writer:
    def __init__(self) -> None:
        self.imports = {"import gpt"}
        self.statements: list[str] = []
        self.definitions: dict[str, Any] = {}
        """The user's classes and functions, by their names in the file."""
        self._variables: dict[Key, tuple[str, Any]] = {}
        self._written: set[Key] = set()
        self._first_names: dict[int, str] = {}

    def add(self, value: Any) -> str:
        """Write it and all that it needs. Returns an expression for it."""
        expression = self.expression(value)
        while len(self._written) < len(self._variables):  # writing one may reserve more
            for (word, _), (_, reserved) in list(self._variables.items()):
                self.define(word, reserved)
        return expression

    def text(self) -> str:
        head = "from __future__ import annotations\n\n" + "\n".join(sorted(self.imports))
        return "\n\n\n".join([head, *self.statements]) + "\n"

    def expression(self, value: Any) -> str:
        """Source text for a value. The statements that it needs are written first."""
        if id(value) in self._first_names and not isinstance(value, int | float | str | None):
            return self._first_names[id(value)]
        inline = inline_expression(value, self)
        if inline is not None:
            return inline
        module, word = library_name(value) or ("", getattr(value, "__name__", ""))
        if module == "builtins":
            return word
        return self.define(word or f"a_{type(value).__name__.lower()}", value)

    def reserve(self, word: str, value: Any) -> str:
        """Name a variable now and write it later. That is enough for a use in a function body."""
        key = word, id(value)
        if key not in self._variables:
            stem = word.strip("_") if word.startswith("__") else word
            stem = stem if stem.isidentifier() and not keyword.iskeyword(stem) else "unnamed"
            taken = {name for name, _ in self._variables.values()} | vars(builtins).keys()
            if getattr(value, "__name__", None) != "gpt":
                taken.add("gpt")
            self._variables[key] = unused_name(stem, taken), value
        return self._variables[key][0]

    def define(self, word: str, value: Any) -> str:
        """Write a variable now. Returns its name."""
        name = self.reserve(word, value)
        if (word, id(value)) not in self._written:
            self._written.add((word, id(value)))
            try:
                self._write(name, value)
            except CopyError:
                raise
            except Exception as error:  # an object may refuse to be taken apart in any way
                raise CopyError(
                    f"it uses {word}, a {type(value).__name__} that cannot be written as source"
                ) from error
        return name

    def _write(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            if not is_library(value.__name__):
                raise CopyError(f"it uses your module {value.__name__} as a whole")
            self.imports.update(Import(name, value.__name__).lines(name))
            return
        is_written = id(value) in self._first_names
        inline = self.expression(value) if is_written else inline_expression(value, self)
        if inline is not None:
            self.statements.append(f"{name} = {inline}")
            if not isinstance(value, tuple | bytes):  # Python may share these by itself
                self._first_names.setdefault(id(value), name)
            return

        self._first_names[id(value)] = name
        home = library_name(value)
        if home:
            refuse_patches(value)
            self.imports.update(Import(name, *home).lines(name))
            return
        if isinstance(value, type) and not is_library(value.__module__):
            statements = [class_statement(name, value, self)]
            self.definitions[name] = value
        elif has_users_body(value):
            statements = function_statements(name, value, self)
            self.definitions[name] = value
        else:
            statements = object_statements(name, value, self)
        self.statements.append("\n".join(statements))
