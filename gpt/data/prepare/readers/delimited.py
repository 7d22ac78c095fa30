"""CSV and TSV. A table that can be read in two ways is refused."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpt.data.prepare.documents import (
    MAX_RECORD_CHARACTERS,
    Document,
    ReadOptions,
    UnreadableError,
    as_document,
    find_column,
    same_name,
)
from gpt.data.prepare.readers import escapes
from gpt.data.prepare.readers.file import File
from gpt.errors import UserError

MAX_TITLE_LINES = 20
SAMPLE_CHARACTERS = 2**22
SEPARATORS = ",;\t|"


class Header(NamedTuple):
    line: int
    names: list[str]
    separator: str
    is_spaced: bool
    """Whether a space follows each separator, and so is no part of a field."""


def read_table(file: File, options: ReadOptions) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = file.lines(options.encoding)
    header = _find_header(file, lines, options)
    names = [find_column(header.names, wanted, file) for wanted in options.text_columns]
    columns = list(map(header.names.index, names))
    sample = _take(lines, SAMPLE_CHARACTERS)
    lines = itertools.chain(sample, lines)
    if options.escapes or options.quoting:
        is_escaped = options.escapes == "backslash"
    else:
        is_cut = sum(map(len, sample)) >= SAMPLE_CHARACTERS
        is_escaped = escapes.are_used("".join(sample), header.separator, is_cut, file)
    if is_escaped:
        lines = (escapes.for_csv_reader(line, header.separator) for line in lines)
        sample = escapes.masked("".join(sample)).split("\n")
    quoting, is_guessed = options.quoting or "csv", not options.quoting and header.separator == "\t"
    if is_guessed and _is_unquoted(sample, len(header.names)):
        quoting = "none"
    rows = csv.reader(
        lines,
        delimiter=header.separator,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if is_escaped else None,
        strict=True,
    )
    start, width = header.line + 1, len(header.names)
    other_way = "" if quoting == "none" else ". If its quotes are just text, add --quoting none"
    if not is_escaped:
        other_way += ". If backslashes escape such characters, add --escapes backslash"
    try:
        for row in rows:
            if is_guessed and header.line + rows.line_num > start and _are_rows(row, width):
                raise UserError(
                    f"{file}, line {start}: a quote opens a field that holds what look like more "
                    "rows. Add --quoting none if its quotes are just text, or else --quoting csv."
                )
            if not any(map(str.strip, row)):
                yield from [[]] if row else []
            elif len(row) < width or any(map(str.strip, row[width:])):
                raise UnreadableError(
                    f"{file}, line {start} has {len(row)} fields, and the header has {width}",
                    f"Put text that holds {header.separator!r} or a line break in double quotes"
                    + other_way,
                )
            elif width == 1 or not _is_header_again(row, header, f"{file}, line {start}"):
                yield as_document([row[column] for column in columns], file, options.encoding)
            start = header.line + 1 + rows.line_num
    except csv.Error as error:
        raise UnreadableError(
            f"{file}, line {start}: broken CSV ({error})",
            f"Close each quote, and double any quote inside a quoted field{other_way}",
        ) from error


def _is_header_again(row: list[str], header: Header, where: str) -> bool:
    """As it is where several files were joined."""
    if (first := row[0].lstrip("\ufeff").strip('"')) not in header.names:
        return False
    names = [first, *row[1 : len(header.names)]]
    if names != header.names and sorted(names) == sorted(header.names):
        raise UserError(f"{where} is a header with another order. Keep the tables in two files.")
    return names == header.names


def _take(lines: Iterator[str], characters: int) -> list[str]:
    taken = []
    while characters > 0 and (line := next(lines, None)) is not None:
        taken.append(line)
        characters -= len(line)
    return taken


def _is_unquoted(sample: list[str], width: int) -> bool:
    """Each line is a whole row, and there are quotes that no writer of CSV would leave so."""
    rows = [line.rstrip("\n").split("\t") for line in sample if line.strip()]
    if any(len(row) != width for row in rows):
        return False
    quoted = [field for row in rows for field in row if '"' in field]
    if width > 1:
        return any(not re.fullmatch('"[^"]*"', field.replace('""', "") or '""') for field in quoted)
    try:  # in one column, the lines of a quoted field are whole rows too
        list(csv.reader(sample, delimiter="\t", strict=True))
    except csv.Error:
        return True
    return False


def _are_rows(row: list[str], width: int) -> bool:
    """Whether each line of a row that spans several has the table's width."""
    lines = "\t".join(row).split("\n")
    return all(line.count("\t") == width - 1 for line in lines if line.strip())


def _fields(line: str, separator: str) -> list[str]:
    fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    while fields and not fields[-1].strip():
        fields.pop()
    return fields


def _find_header(file: File, lines: Iterator[str], options: ReadOptions) -> Header:
    """Consume lines up to the first that names the text column, if those above it are titles."""
    wanted, above = options.text_columns[0], list[str]()
    separators = "\t,;|" if (options.format or file.format) == "tsv" else SEPARATORS
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES + 1), 1):
        for mark in sorted(separators, key=lambda mark: -len(_fields(line, mark))):
            if any(same_name(name, wanted) for name in _fields(line, mark)):
                header = Header(number, _fields(line, mark), mark, f"{mark} " in line)
                if names := next(
                    filter(None, (_as_row(text, header, line) for text in above)), None
                ):
                    raise UserError(
                        f"{file} has no column {wanted!r}. Columns found: {_listed(names)}. Name "
                        f"the one that holds the text with --text-column. If line {number} is the "
                        "header, remove the lines above it."
                    )
                return header
        above.append(line)
    splits = [[_fields(line, mark) for mark in separators] for line in above]
    widest = [max(split, key=len) for split in splits if any(split)]
    if widest:
        find_column(next((names for names in widest if len(names) > 1), widest[0]), wanted, file)
    return Header(0, options.text_columns, ",", is_spaced=False)


def _as_row(line: str, header: Header, header_line: str) -> list[str] | None:
    """The fields of a line above a supposed header, unless it can only be a title."""
    if len(header.names) == 1:  # a title has several words, and a column's name seldom does
        fields = max((_fields(line, mark) for mark in SEPARATORS), key=len)
        is_prose = " " in line.strip() and not re.search(r"\t\S|\w[,;|]\S", line)
        return None if is_prose else fields
    fields, tight = _fields(line, header.separator), re.escape(header.separator) + r"\S"
    is_prose = bool(re.search(tight, header_line)) and not re.search(
        tight, line.rstrip(f"\n{SEPARATORS}")
    )
    return fields if len(fields) >= len(header.names) and not is_prose else None


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:20])
