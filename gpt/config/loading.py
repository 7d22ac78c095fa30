"""Build a Config from a file, the files that it extends, and overrides."""

import os
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import ValidationError

from gpt.config.choice import PART_KEYS
from gpt.config.origin import came_with_a_model
from gpt.config.schema import Config, ConflictError
from gpt.config.shipped import find
from gpt.config.values import Section
from gpt.config.yaml_file import parse_yaml, read_yaml
from gpt.errors import UserError, suggest

MAX_EXTENDS = 16
MIXTURE_KEY = "data.dataset"  # the keys under it are dataset names, which keep case and dots

Stored = TypeVar("Stored", bound=Section)


class Setting(NamedTuple):
    key: str  # dotted, as in train.seed
    value: Any
    origin: str  # the file or option to name in a message


def load_config(name: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Load a shipped config or a file. Each override is `KEY=VALUE`."""
    return build_config(read_settings(name, overrides))


def read_settings(name: str | Path, overrides: Iterable[str] = ()) -> list[Setting]:
    overriding = list(override_settings(overrides))
    return [*file_settings(find(str(name))), *overriding]


def file_settings(path: Path, children: tuple[Path, ...] = ()) -> list[Setting]:
    """The settings of `path`, after those of the files that it extends."""
    chain = (*children, path)
    if any(path.samefile(child) for child in children):
        cycle = " -> ".join(map(str, chain))
        raise UserError(f"{children[-1]}: extends goes in a cycle ({cycle}). Remove one of them.")
    if len(children) > MAX_EXTENDS:
        raise UserError(f"{chain[0]}: extends goes past the limit of {MAX_EXTENDS} files.")

    return tree_settings(read_yaml(path), str(path), chain)


def tree_settings(
    tree: Mapping[str, Any], origin: str, chain: tuple[Path, ...] = ()
) -> list[Setting]:
    """`chain` holds the files that led here through `extends`, ending with the tree's own file."""
    path = chain[-1] if chain else None
    settings = flatten(tree, origin, path.parent if path else Path())
    if not settings:
        raise UserError(
            f"{origin} holds no settings. Save them there first, or start from a shipped config "
            "with `extends: quickstart`. `gptlab configs` lists those."
        )
    stored = [str(file) for file in chain if came_with_a_model(file)]
    if stored:  # its imports need the user's trust, and so do those of the files that it extends
        settings = [s._replace(origin=stored[0]) if s.key == "imports" else s for s in settings]
    parent = next((setting for setting in settings if setting.key == "extends"), None)
    if parent is None:
        return settings
    if not isinstance(parent.value, str):
        raise UserError(f"{origin}: extends should be the name or path of one config.")
    settings.remove(parent)
    return [*file_settings(find(parent.value, named_in=path), chain), *settings]


def override_settings(overrides: Iterable[str], option: str = "--set") -> Iterator[Setting]:
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"{option} {override}: write KEY=VALUE, as in train.seed=1.")
        yield from flatten({key: parse_yaml(value.strip(), f"{option} {key}")}, option)


def flatten(tree: Mapping[str, Any], origin: str, folder: Path = Path()) -> list[Setting]:
    """Turn nested keys into dotted keys in lower case.

    Each file under `imports` is relative to `folder`, and becomes a setting of its own.
    """

    def leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[Setting]:
        for name, value in tree.items():
            key = prefix + name.strip().lower()
            if isinstance(value, Mapping) and key != MIXTURE_KEY:
                yield from leaves(value, f"{key}.")
            elif value is not None or key not in Config.model_fields:  # an empty section is fine
                yield Setting(key, str(value) if isinstance(value, Path) else value, origin)

    settings: dict[str, Setting] = {}
    for setting in leaves(tree, ""):
        if setting.key in settings:
            raise UserError(f"{origin}: duplicate key {setting.key}. Keep one of the two.")
        settings[setting.key] = setting
    imports = settings.pop("imports").value if "imports" in settings else []
    names = imports if isinstance(imports, list | tuple) else [imports]
    if not all(isinstance(name, str | Path) for name in names):
        raise UserError(f"{origin}: imports should list Python files, as in [my_parts.py].")
    paths = (str((folder / os.path.expanduser(name)).absolute()) for name in names)  # noqa: PTH111
    return [*settings.values(), *(Setting("imports", path, origin) for path in paths)]


def part_key(key: str) -> str | None:
    """The part that a key belongs to, such as model.norm_type for model.norm_type.groups."""
    return next((k for k in PART_KEYS.values() if f"{key}.".startswith(f"{k}.")), None)


def names_a_part(setting: Setting) -> bool:
    return part_key(setting.key) == setting.key.removesuffix(".name")


def _drop_replaced_parts(settings: list[Setting]) -> list[Setting]:
    """Keep only the last part that is named for each key, and the options meant for that part."""
    kept = []
    by_part: dict[str, list[Setting]] = {}
    for setting in settings:
        key = part_key(setting.key)
        if key:
            by_part.setdefault(key, []).append(setting)
        else:
            kept.append(setting)

    for key, own in by_part.items():
        names = list(filter(names_a_part, own))
        last = names[-1] if names else Setting(key, attrgetter(key)(Config()), own[0].origin)
        kept.append(last._replace(key=f"{key}.name"))
        for index, option in enumerate(own):
            if names_a_part(option):
                continue
            owner = _owner(own, index) or last
            # Naming the same part again as `{name: x}` keeps its options. A bare `x` resets them.
            is_repeated = last.key != key and str(owner.value).lower() == str(last.value).lower()
            if owner is last or is_repeated:
                kept.append(option)
    return kept


def _owner(settings: list[Setting], index: int) -> Setting | None:
    """An option belongs to the part that its own file names, or else to the one before it."""
    earlier = list(filter(names_a_part, reversed(settings[:index])))
    later = list(filter(names_a_part, settings[index:]))
    same_file = [name for name in earlier + later if name.origin == settings[index].origin]
    return next(iter(same_file + earlier), None)


def build_config(settings: list[Setting]) -> Config:
    """Later settings win, and imports add up. A part's options are not checked yet."""
    known = list(_keys(Config))
    imports = [setting.value for setting in settings if setting.key == "imports"]
    tree: dict[str, Any] = {"imports": list(dict.fromkeys(imports))}
    for key, value, origin in _drop_replaced_parts([s for s in settings if s.key != "imports"]):
        if key not in known and not part_key(key):
            raise UserError(f"{origin}: unknown key {key}. {_hint(key, known)}")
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


def _hint(unknown_key: str, known: list[str]) -> str:
    if unknown_key.startswith(f"{MIXTURE_KEY}."):
        return f"Give the whole mixture, as in {MIXTURE_KEY}={{fineweb: 3, wiki: 1}}."
    in_other_sections = [key for key in known if key.split(".")[-1] == unknown_key.split(".")[-1]]
    if in_other_sections:
        return f"Did you mean {' or '.join(in_other_sections)}?"
    return suggest(unknown_key, [*known, "extends"])


def read_stored(kind: type[Stored], values: Any, path: Path, prefix: str = "") -> Stored:
    """Read settings that a run has stored. An unknown one means another version, not damage."""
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
    """The dotted key of pydantic's first error, and a sentence that explains it."""
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return key, f"{key} is missing. Add it."
    rule = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if first["type"] in ("model_type", "dict_type"):
        rule = "should hold keys of its own, indented below it"
    if first["type"] == "too_short":
        rule = f"should have at least {first['ctx']['min_length']} in it"
    given = "empty" if first["input"] is None else f"{first['input']!r:.60}"
    return key, f"{key} is {given}, but {rule}."


def _explain(error: ValidationError, settings: list[Setting]) -> UserError:
    key, sentence = complaint(error)
    keys: tuple[str, ...] = (key,)
    cause = error.errors()[0].get("ctx", {}).get("error")
    if isinstance(cause, ConflictError):
        keys, sentence = cause.keys, str(cause)
    at_fault = [s for s in settings if s.key in keys or part_key(s.key) in keys]
    # A missing key has no setting of its own, so name the file that set another in its section.
    same_section = [s for s in settings if key.startswith(s.key.rpartition(".")[0])]
    culprits = at_fault or same_section or settings
    return UserError(f"{culprits[-1].origin}: {sentence}")


def _keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _keys(kind, f"{prefix}{name}.")
