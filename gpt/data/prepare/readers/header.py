"""Find the header of a CSV or TSV file, which may have a title above it."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpt.data.prepare.documents import ReadOptions, column_problem, find_column, same_name
from gpt.data.prepare.readers.file import File
from gpt.errors import UserError

MAX_TITLE_LINES = 20
SEPARATORS = ",;\t|"


class Header(NamedTuple):
    line: int
    names: list[str]
    separator: str
    is_spaced: bool
    """Whether a space follows each separator, and so is not part of a field."""


def find_header(file: File, lines: Iterator[str], options: ReadOptions) -> Header:
    """Consume lines up to the first that names the text column. Those above must be titles."""
    wanted = options.text_columns[0]
    separators = "\t,;|" if (options.format or file.format) == "tsv" else SEPARATORS
    above: list[str] = []
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES + 1), 1):
        for mark in sorted(separators, key=lambda mark: -len(_fields(line, mark))):
            names = _fields(line, mark)
            if not any(same_name(name, wanted) for name in names):
                continue
            header = Header(number, names, mark, is_spaced=f"{mark} " in line)
            for earlier_line in above:
                columns = _as_header(earlier_line, header, line)
                if columns:
                    problem = column_problem(columns, wanted, file, is_repeated=False)
                    remedy = f"If line {number} is the header, remove the lines above it."
                    raise UserError(f"{problem} {remedy}")
            return header
        above.append(line)

    rows = [_most_fields(line, separators) for line in above]
    likely_headers = [row for row in rows if len(row) > 1] or [row for row in rows if row]
    if likely_headers:
        find_column(likely_headers[0], wanted, file)  # raises, and lists the columns
    return Header(0, options.text_columns, ",", is_spaced=False)  # the file is empty


def _as_header(line: str, header: Header, header_line: str) -> list[str]:
    """The fields of a line above `header` if it could be the real header, and none for a title."""
    if len(header.names) == 1:  # a title has several words, and a column's name seldom does
        is_title = " " in line.strip() and not re.search(r"\t\S|\w[,;|]\S", line)
        return [] if is_title else _most_fields(line, SEPARATORS)
    # In a title, a space follows each comma.
    unspaced = re.compile(re.escape(header.separator) + r"\S")
    if unspaced.search(header_line) and not unspaced.search(line.rstrip(f"\n{SEPARATORS}")):
        return []
    fields = _fields(line, header.separator)
    return fields if len(fields) >= len(header.names) else []


def _most_fields(line: str, separators: str) -> list[str]:
    return max((_fields(line, mark) for mark in separators), key=len)


def _fields(line: str, separator: str) -> list[str]:
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    while fields and not fields[-1].strip():
        fields.pop()
    return fields
