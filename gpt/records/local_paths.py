"""Find the paths of this machine in a setting's value, to keep them out of what others read."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

from pydantic_core import to_jsonable_python

# What stands in published records for a path in a part's option.
LOCAL_PATH = "a-local-path"

WEB_ADDRESS = re.compile(r"https?://\S+")
# Such as /data, ~/data, ../data, $HOME/data or C:\data, also after other text, as in "file=/data".
ROOTED = re.compile(r"""(^|[\s=,;:@'"(\[])((~\w*|\.\.?|\$\{?\w+\}?)?/+|[A-Za-z]:[/\\])[^\s/]""")
# Such as tables/gains.npy or tables/small/gains.
RELATIVE = re.compile(r"/.*\.[A-Za-z]\w*$|[A-Za-z][\w.-]*/[\w.-]+/")


def is_path(text: str) -> bool:
    """Text such as `pre/post` or `1/sqrt(d)` is a path only if it starts with a folder's name."""
    if "/" not in text.replace("\\", "/") or WEB_ADDRESS.fullmatch(text):
        return False
    if ROOTED.search(text) or RELATIVE.search(text):
        return True
    first, slash, _ = text.partition("/")
    return bool(slash) and os.path.lexists(first)


def replace_paths(value: Any, replace: Callable[[str], str]) -> Any:
    """The value as JSON holds it, with `replace(path)` for each path, at any depth."""
    value = to_jsonable_python(value)
    if isinstance(value, list):
        return [replace_paths(item, replace) for item in value]
    if isinstance(value, dict):
        replaced = {}
        for number, (key, item) in enumerate(value.items(), 1):
            name = replace_paths(key, replace)
            if name in replaced:  # two paths have become one name
                name = f"{name}-{number}"
            replaced[name] = replace_paths(item, replace)
        return replaced
    return replace(value) if isinstance(value, str) and is_path(value) else value


def paths_in(value: Any) -> list[str]:
    found = []

    def note(path: str) -> str:
        found.append(path)
        return path

    replace_paths(value, note)
    return found


def shortened(path: str) -> str:
    return "…/" + PureWindowsPath(path).name  # which splits at both kinds of slash


def distinct_name(path: str) -> str:
    """The shortened path with a hash, which tells apart two files of the same name."""
    return f"{shortened(path)} ({hashlib.sha256(path.encode()).hexdigest()[:6]})"


def shown_key(key: str) -> str:
    """An option that is a mapping from paths puts them into its dotted keys."""
    *option, rest = key.split(".", 3)
    return ".".join([*option, replace_paths(rest, distinct_name)])
