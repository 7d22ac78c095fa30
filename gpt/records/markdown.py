"""Write Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence


def text(value: object) -> str:
    one_line = " ".join(str(value).split())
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
