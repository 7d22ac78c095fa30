"""Write the user's functions and classes."""

import argparse
import ast
import dataclasses
import enum
import functools
import inspect
import typing
from importlib.util import find_spec
from types import FunctionType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from gpt.parts.notebook.objects import (
    CopyError,
    has_users_body,
    is_library,
    is_submodule,
    is_users_function,
    members,
)
from gpt.parts.notebook.patches import refuse_patches
from gpt.parts.notebook.sources import find_definition
from gpt.parts.notebook.values import call
from gpt.parts.scopes import rename_globals
from gpt.parts.syntax import remove_registration

if TYPE_CHECKING:
    from gpt.parts.notebook.writer import Writer

# These decorators are written from what the class holds, and not from the source.
METHOD_DECORATORS = {"staticmethod", "classmethod", "property", "cached_property", "setter"}
DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "compare", "kw_only")

NameOf = typing.Callable[[str, Any], str]
"""From a variable and its value to its name in the file."""


def function_statements(name: str, value: Any, writer: "Writer") -> list[str]:
    statements = [ast.unparse(_function(name, value, writer))]
    if is_users_function(value):
        statements += [f"{name}.{key} = {writer.expression(v)}" for key, v in vars(value).items()]
    return statements


def class_statement(name: str, cls: type, writer: "Writer") -> str:
    bases: list[Any] = [base for base in cls.__bases__ if base is not object]
    own = members(cls)
    decorator = ""
    lines = []
    is_named_tuple = issubclass(cls, tuple) and "_fields" in own
    if is_named_tuple:
        bases = [typing.NamedTuple]
        lines = _named_tuple_fields(cls, writer)
    elif issubclass(cls, enum.Enum):
        lines = [f"{key} = {writer.expression(v.value)}" for key, v in cls.__members__.items()]
    elif "__dataclass_fields__" in vars(cls):
        parameters = vars(cls)["__dataclass_params__"]
        options = {key: getattr(parameters, key) for key in DATACLASS_OPTIONS}
        decorator = f"@{call(dataclasses.dataclass, writer, **options)}\n"
        fields = _dataclass_fields(cls, writer)
        lines = list(fields.values())
        own = {k: v for k, v in own.items() if k not in fields and not _is_from_dataclass(v)}
    if is_named_tuple or issubclass(cls, enum.Enum):  # which make their other members themselves
        own = {key: member for key, member in own.items() if _methods(key, member, writer)}

    words = [writer.expression(base) for base in bases]
    if type(cls) not in (type, *map(type, bases)):
        words.append(f"metaclass={writer.expression(type(cls))}")
    body: list[ast.stmt] = ast.parse("\n".join(lines)).body
    for key, member in own.items():
        methods = _methods(key, member, writer)
        for method_decorator, function in methods:
            node = _function(key, function, writer, cls)
            if method_decorator:
                node.decorator_list.insert(0, _parse(method_decorator))
            body.append(node)
        if not methods:
            body += ast.parse(f"{key} = {writer.expression(member)}").body

    statement = ast.parse(f"{decorator}class {name}({', '.join(words)}): pass").body[0]
    assert isinstance(statement, ast.ClassDef)
    statement.body = body or statement.body
    return ast.unparse(statement)


def _methods(name: str, member: Any, writer: "Writer") -> list[tuple[str, Any]]:
    """The user's functions that make up a member of a class, each with its decorator."""
    found: list[tuple[str, Any]] = [("", member)]
    if type(member) in (staticmethod, classmethod):
        found = [(type(member).__name__, member.__func__)]
    elif isinstance(member, functools.cached_property):
        found = [(writer.expression(functools.cached_property), member.func)]
    elif isinstance(member, property):
        found = [
            ("property", member.fget),
            (f"{name}.setter", member.fset),
            (f"{name}.deleter", member.fdel),
        ]
    return [
        (decorator, function)
        for decorator, function in found
        if has_users_body(function) and not _is_generated(function)
    ]


def _is_generated(function: Any) -> bool:
    """Whether Python wrote it, as it does the methods of dataclasses and named tuples."""
    inner = inspect.unwrap(function)
    is_of_named_tuple = inner.__globals__.get("__name__", "").startswith("namedtuple_")
    return is_of_named_tuple or inner.__code__.co_qualname.startswith("__create_fn__")


def _is_from_dataclass(member: Any) -> bool:
    if not isinstance(member, FunctionType):
        return False
    return member.__module__ == "dataclasses" or (has_users_body(member) and _is_generated(member))


def _dataclass_fields(cls: Any, writer: "Writer") -> dict[str, str]:
    hints = typing.get_type_hints(cls, include_extras=True)
    lines = {}
    for field in dataclasses.fields(cls):
        if field.name in inspect.get_annotations(cls):
            options = {key: getattr(field, key) for key in FIELD_OPTIONS}
            options = {key: v for key, v in options.items() if v is not dataclasses.MISSING}
            value = call(dataclasses.field, writer, **options)
            lines[field.name] = f"{field.name}: {writer.expression(hints[field.name])} = {value}"
    return lines


def _named_tuple_fields(cls: Any, writer: "Writer") -> list[str]:
    hints = typing.get_type_hints(cls, include_extras=True)
    lines = []
    for name in cls._fields:
        line = f"{name}: {writer.expression(hints.get(name, Any))}"
        if name in cls._field_defaults:
            line += f" = {writer.expression(cls._field_defaults[name])}"
        lines.append(line)
    return lines


def _function(name: str, value: Any, writer: "Writer", cls: type | None = None) -> ast.FunctionDef:
    """Its `def`, with the present values of its defaults, and the file's names for its globals."""
    function = inspect.unwrap(value)
    # A wrapper of the user's is an ordinary closure. But a method has to stay inside its class.
    if is_users_function(value) and not (cls and is_users_function(function)):
        function = value
    node = find_definition(function)
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    closure = {word: cell.cell_contents for word, cell in cells}
    _refuse_what_cannot_move(node, function, closure.pop("__class__", cls) is cls)
    scope = function.__globals__ | closure
    assigned = {
        ast.unparse(part)
        for part in ast.walk(node)
        if isinstance(part, ast.Attribute) and not isinstance(part.ctx, ast.Load)
    }

    def rename(name_of: NameOf, word: str, attributes: tuple[str, ...]) -> tuple[str, int] | None:
        if word not in scope:
            if word in ("globals", "eval", "exec"):
                raise CopyError(f"{function.__qualname__} calls {word}, which hides what it uses")
            return None
        found, used = _follow(scope[word], attributes)
        refuse_patches(found, attributes[used:])
        path = [word, *attributes[:used]]
        if ".".join(path) in assigned:
            raise CopyError(f"{function.__qualname__} assigns to {'.'.join(path)}")
        return name_of("_".join(path), found), used

    # The wrappers that were taken off are made again by their decorators.
    remove_registration(node)
    decorators = [
        rename_globals(decorator, functools.partial(rename, writer.define))
        for decorator in node.decorator_list
        if function is not value
        and ast.unparse(decorator).rpartition(".")[2] not in METHOD_DECORATORS
    ]
    # Only the body and the annotations are renamed. The rest is written from present values.
    node.name = ""
    node.decorator_list = []
    node.args.defaults = []
    node.args.kw_defaults = []
    rename_globals(node, functools.partial(rename, writer.reserve))

    node.name = name
    node.decorator_list = decorators
    node.args.defaults = [_parse(writer.expression(v)) for v in function.__defaults__ or ()]
    defaults = function.__kwdefaults__ or {}
    node.args.kw_defaults = [
        _parse(writer.expression(defaults[argument.arg])) if argument.arg in defaults else None
        for argument in node.args.kwonlyargs
    ]
    return node


def _follow(value: Any, attributes: tuple[str, ...]) -> tuple[Any, int]:
    """Of `helpers.size` or `args.power`, only that one attribute is copied.

    Returns it, and how many of the attributes lead to it.
    """
    for used, attribute in enumerate(attributes):
        if isinstance(value, ModuleType) and is_library(value.__name__):
            goes_on = is_submodule(value, attribute)  # which may need an import of its own
        else:
            is_namespace = isinstance(value, ModuleType | SimpleNamespace | argparse.Namespace)
            goes_on = is_namespace and attribute in vars(value)
        if not goes_on:
            return value, used
        value = getattr(value, attribute)
    return value, len(attributes)


def _refuse_what_cannot_move(node: ast.FunctionDef, function: Any, is_in_its_class: bool) -> None:
    name = function.__qualname__
    if not is_in_its_class:
        raise CopyError(f"{name} calls super(), and is used outside its class")
    for part in ast.walk(node):
        modules = []
        if isinstance(part, ast.Nonlocal) and set(part.names) & set(function.__code__.co_freevars):
            raise CopyError(f"{name} changes a `nonlocal` variable")
        if isinstance(part, ast.Import):
            modules = [alias.name for alias in part.names]
        elif isinstance(part, ast.ImportFrom):
            modules = ["." * part.level + (part.module or "")]
        for module in modules:
            package = module.partition(".")[0]
            if not package or (find_spec(package) and not is_library(package)):
                raise CopyError(f"{name} imports your module {module} inside the function")


def _parse(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body
