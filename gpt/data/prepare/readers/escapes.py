"""Backslash escapes in a table, as R, Spark, MySQL and PostgreSQL write them."""

import re

from gpt.errors import UserError

ESCAPE = re.compile(r"\\(.)", re.DOTALL)
LETTERS = {"n": "\n", "t": "\t", "r": "\r"}
# A lowercase letter after it would more likely make it part of a path or of a LaTeX command.
WRITTEN_LINE_BREAK = re.compile(r"\\n(?![a-z])")


def are_used(sample: str, separator: str, is_cut: bool, file: object) -> bool:
    """Whether the start of a table uses escapes. An ambiguous table is refused."""
    if "\\" not in sample:
        return False
    others = set(ESCAPE.findall(sample)) - {'"', "\\", "\n", separator}
    is_valid_csv = _has_valid_quotes(sample, separator, is_cut)
    escapes_quotes = not is_valid_csv and _has_valid_quotes(masked(sample), separator, is_cut)
    if escapes_quotes and not others:
        return True
    may_escape_line_breaks = (
        separator == "\t" and others <= LETTERS.keys() and WRITTEN_LINE_BREAK.search(sample)
    )
    if not escapes_quotes and not may_escape_line_breaks:
        return False
    raise UserError(
        f'{file} has backslashes that may be escapes, such as \\" for a quote or \\n for a line '
        "break. Add --escapes backslash if they are, or --escapes none if they are just text."
    )


def masked(text: str) -> str:
    """Replace each escape with a plain letter."""
    return ESCAPE.sub("x", text)


def for_csv_reader(line: str, separator: str) -> str:
    """Rewrite a line for `csv`, which knows no \\n or \\t and drops any other backslash."""

    def respelt(escape: re.Match[str]) -> str:
        if escape[1] in LETTERS:
            return "\\" + LETTERS[escape[1]]
        return escape[0] if escape[1] in f'"\\\n{separator}' else "\\" + escape[0]

    return ESCAPE.sub(respelt, line.removesuffix("\n") + "\n")


def _has_valid_quotes(sample: str, separator: str, is_cut: bool) -> bool:
    """Whether each quote encloses a field, or is doubled inside one."""
    mark = re.escape(separator)
    end = r'(?:"|\Z)' if is_cut else '"'
    field = rf'(?: *"(?:[^"]++|"")*+{end}|[^"\n{mark}]*+)'
    return bool(re.fullmatch(rf"(?:{field}[\n{mark}])*+{field}", sample))
