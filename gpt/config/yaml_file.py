"""Read YAML as dicts, lists and strings, with limits on its size.

Scalars stay text, and the schema decides what they mean. That avoids YAML 1.1's guesses, by which
1e-3 is a string, 010 is eight and an arm named `no` is False.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gpt.errors import UserError

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000


def read_yaml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB. Is it a config?")
    document = parse_yaml(content, str(path))
    if not isinstance(document, dict | None):
        raise UserError(f"{path} should hold `key: value` lines, with a space after each colon.")
    return document or {}


def parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        depth = 0  # checked first, because deep nesting would overflow the stack in `compose`
        for event in yaml.parse(content, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            _check_depth(depth, origin)
        root = yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{origin}, line {line}: not valid YAML ({error.problem}). Indent with spaces, put a "
            "space after each colon, and quote text that has special characters."
        ) from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error
    return root and _value(root, origin, 0, itertools.count())


def _check_depth(depth: int, origin: str) -> None:
    if depth > MAX_DEPTH:
        raise UserError(f"{origin} nests past the limit of {MAX_DEPTH} levels. Flatten it.")


def _value(node: yaml.Node, origin: str, depth: int, counter: Iterator[int]) -> Any:
    _check_depth(depth, origin)
    if next(counter) > MAX_VALUES:
        raise UserError(
            f"{origin} is over the limit of {MAX_VALUES:,} values, aliases expanded. Shorten it."
        )
    if isinstance(node, yaml.ScalarNode):
        is_null = node.style is None and node.value.lower() in ("", "~", "null")
        return None if is_null else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, origin, depth + 1, counter) for item in node.value]

    mapping: dict[str, Any] = {}
    for key, item in node.value:
        where = f"{origin}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{where}: a key should be a plain name.")
        if key.value in mapping:
            raise UserError(f"{where}: duplicate key {key.value}. Keep one of the two.")
        mapping[key.value] = _value(item, origin, depth + 1, counter)
    if isinstance(mapping.get("<<"), dict):  # YAML's merge key
        return mapping.pop("<<") | mapping
    return mapping
