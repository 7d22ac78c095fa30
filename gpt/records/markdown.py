"""Write Markdown in which users' text stays text."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpt import files
from gpt.console import printable


def text(value: object) -> str:
    one_line = " ".join(printable(str(value)).split())
    # An underscore inside a word is not markup, and is common in our names.
    return re.sub(r"[\\`*\[\]<>|&$~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", one_line)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(text, header), ["---"] * len(header), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(content: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def page(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block) + "\n"


def pictures(content: str) -> dict[str, str]:
    """The titles of those that a page of ours shows, by their files."""
    shown = re.findall(r"^!\[(.*)\]\(([\w.=+/-]+\.png)\)$", content, re.MULTILINE)
    return {file: title for title, file in shown}


def sealed(content: str) -> str:
    """A page that can later be told from one that somebody has edited."""
    return f"{content}\n<!-- gptlab {hashlib.sha256(content.encode()).hexdigest()[:16]} -->\n"


def is_sealed(found: str) -> bool:
    return found == sealed(found.rpartition("\n<!-- gptlab ")[0])


def read_if_ours(path: Path, last_line: str) -> str | None:
    """A page's text, if it ends in `last_line` and fits its seal. Format 1 has no seal."""
    found = files.head(path, 2**24).decode(errors="replace").replace("\r\n", "\n")
    content = found.rpartition("\n<!-- gptlab ")[0] or found
    is_ours = content.endswith(last_line + "\n") and found in (content, sealed(content))
    return found if is_ours else None
