"""Write Markdown in which users' text stays text."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpt import files
from gpt.console import printable
from gpt.records.older_formats import is_format_1_page

SEAL = "\n<!-- gptlab "


def text(value: object) -> str:
    """Put a value on one line, and escape whatever Markdown would take for markup."""
    one_line = " ".join(printable(str(value)).split())
    # An underscore inside a word is not markup, and is common in our names.
    return re.sub(r"[\\`*\[\]<>|&$~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", one_line)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(text, cells))} |" for cells in lines)


def code(content: str, language: str) -> str:
    fence = "```"
    while fence in content:
        fence += "`"
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def page(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block) + "\n"


def pictures(content: str) -> dict[str, str]:
    """The pictures that a page of ours shows: each one's title by its file name."""
    shown = re.findall(r"^!\[(.*)\]\(([\w.=+/-]+\.png)\)$", content, re.MULTILINE)
    return {file: title for title, file in shown}


def sealed(content: str) -> str:
    """Add a seal: a comment with the text's checksum, which shows later whether it was edited."""
    return f"{content}{SEAL}{hashlib.sha256(content.encode()).hexdigest()[:16]} -->\n"


def is_sealed(found: str) -> bool:
    return found == sealed(found.rpartition(SEAL)[0])


def read_if_ours(path: Path, last_line: str) -> str | None:
    """A page's text, if gptlab wrote it with this `last_line` and nobody has edited it."""
    found = files.head(path, 2**24).decode(errors="replace").replace("\r\n", "\n")
    if SEAL in found:
        is_ours = is_sealed(found) and found.rpartition(SEAL)[0].endswith(last_line + "\n")
    else:
        is_ours = is_format_1_page(found, last_line)
    return found if is_ours else None
