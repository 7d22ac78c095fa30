"""Build a Config from a file, the files that it extends, and overrides."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import ValidationError

from gpt.config.schema import Config, ConflictError
from gpt.config.shipped import find
from gpt.config.values import Section
from gpt.config.yaml_file import parse_yaml, read_yaml
from gpt.errors import UserError, suggest

MAX_EXTENDS = 16

Stored = TypeVar("Stored", bound=Section)


class Setting(NamedTuple):
    key: str  # dotted, as in train.seed
    value: Any
    origin: str  # the file or option to name in a message


def load_config(name: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Load a shipped config or a file. Each override is `KEY=VALUE`."""
    return build_config([*file_settings(find(str(name))), *override_settings(overrides)])


def file_settings(path: Path, children: tuple[Path, ...] = ()) -> list[Setting]:
    """The settings of `path`, after those of the files that it extends."""
    chain = (*children, path)
    if any(path.samefile(child) for child in children):
        cycle = " -> ".join(map(str, chain))
        raise UserError(f"{children[-1]}: extends goes in a cycle ({cycle}). Remove one of them.")
    if len(children) > MAX_EXTENDS:
        raise UserError(f"{chain[0]}: extends goes past the limit of {MAX_EXTENDS} files.")

    settings = {setting.key: setting for setting in flatten(read_yaml(path), str(path))}
    if (parent := settings.pop("extends", None)) is None:
        return list(settings.values())
    if not isinstance(parent.value, str):
        raise UserError(f"{path}: extends should be the name or path of one config.")
    return [*file_settings(find(parent.value, named_in=path), chain), *settings.values()]


def override_settings(overrides: Iterable[str]) -> Iterator[Setting]:
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"--set {override}: write KEY=VALUE, as in train.seed=1.")
        yield from flatten({key: parse_yaml(value.strip(), f"--set {key}")}, "--set")


def flatten(tree: Mapping[str, Any], origin: str) -> list[Setting]:
    """Nested and dotted keys mean the same, in any letter case."""

    def leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[Setting]:
        for name, value in tree.items():
            key = prefix + name.strip().lower()
            if isinstance(value, Mapping):
                yield from leaves(value, f"{key}.")
            elif value is not None or key not in Config.model_fields:  # an empty section is fine
                yield Setting(key, value, origin)

    settings: dict[str, Setting] = {}
    for setting in leaves(tree, ""):
        if settings.setdefault(setting.key, setting) is not setting:
            raise UserError(f"{origin}: duplicate key {setting.key}. Keep one of the two.")
    return list(settings.values())


def build_config(settings: list[Setting]) -> Config:
    """Later settings win."""
    known = list(_keys(Config))
    tree: dict[str, Any] = {}
    for key, value, origin in settings:
        if key not in known:
            misplaced = [k for k in known if k.split(".")[-1] == key.split(".")[-1]]
            hint = suggest(key, [*known, "extends"])
            hint = f"Did you mean {' or '.join(misplaced)}?" if misplaced else hint
            raise UserError(f"{origin}: unknown key {key}. {hint}")
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            if not isinstance(branch.get(section), dict):
                branch[section] = {}
            branch = branch[section]
        branch[name] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        raise _explain(error, settings) from error


def read_stored(kind: type[Stored], values: Any, path: Path, prefix: str = "") -> Stored:
    """Settings that a run has stored. One that we do not know is no sign of damage."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        key, sentence = complaint(error)
        if error.errors()[0]["type"] == "extra_forbidden":
            sentence = f"{key} is not a key here."
        raise UserError(
            f"{path} has a setting that this version of gptlab does not know: {prefix}{sentence} "
            "Use the version or the branch that wrote it."
        ) from error


def complaint(error: ValidationError) -> tuple[str, str]:
    """The dotted key of a validation's first error, and a sentence about it."""
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return key, f"{key} is missing. Add it."
    rule = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if first["type"] in ("model_type", "dict_type"):
        rule = "should hold keys of its own, indented below it"
    given = "empty" if first["input"] is None else f"{first['input']!r:.60}"
    return key, f"{key} is {given}, but {rule}."


def _explain(error: ValidationError, settings: list[Setting]) -> UserError:
    key, sentence = complaint(error)
    keys: tuple[str, ...] = (key,)
    if isinstance(cause := error.errors()[0].get("ctx", {}).get("error"), ConflictError):
        keys, sentence = cause.keys, str(cause)
    # A missing key has no setting of its own, so one from its section is blamed.
    nearby = [s for s in settings if key.startswith(s.key.rpartition(".")[0])]
    culprits = [s for s in settings if s.key in keys] or nearby or settings
    return UserError(f"{culprits[-1].origin}: {sentence}")


def _keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _keys(kind, f"{prefix}{name}.")
