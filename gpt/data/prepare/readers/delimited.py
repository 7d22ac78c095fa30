"""CSV and TSV. A table that can be read in two ways is refused."""

import csv
import itertools
import re
from collections.abc import Iterator

from gpt.data.prepare.documents import (
    MAX_RECORD_CHARACTERS,
    Document,
    ReadOptions,
    UnreadableError,
    as_document,
    find_column,
)
from gpt.data.prepare.readers import escapes
from gpt.data.prepare.readers.file import File
from gpt.data.prepare.readers.header import Header, find_header
from gpt.errors import UserError

SAMPLE_CHARACTERS = 2**22  # the start of the table, from which quoting and escapes are guessed


def read_table(file: File, options: ReadOptions) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = file.lines(options.encoding)
    header = find_header(file, lines, options)
    width = len(header.names)
    names = [find_column(header.names, wanted, file) for wanted in options.text_columns]
    columns = [header.names.index(name) for name in names]

    sample = _take(lines, SAMPLE_CHARACTERS)
    lines = itertools.chain(sample, lines)
    is_escaped = _is_escaped(sample, header, file, options)
    if is_escaped:
        lines = (escapes.for_csv_reader(line, header.separator) for line in lines)
        sample = escapes.masked("".join(sample)).split("\n")
    is_guessed = not options.quoting and header.separator == "\t"
    is_unquoted = _is_unquoted(sample, width) if is_guessed else options.quoting == "none"
    rows = csv.reader(
        lines,
        delimiter=header.separator,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        escapechar="\\" if is_escaped else None,
        strict=True,
    )
    other_way = "" if is_unquoted else ". If its quotes are just text, add --quoting none"
    if not is_escaped:
        other_way += ". If backslashes escape such characters, add --escapes backslash"

    start = header.line + 1  # the line on which the row begins
    try:
        for row in rows:
            end = header.line + rows.line_num
            if is_guessed and end > start and _are_rows(row, width):
                raise UserError(
                    f"{file}, line {start}: a quote opens a field that holds what look like more "
                    "rows. Add --quoting none if its quotes are just text, or else --quoting csv."
                )
            if not any(map(str.strip, row)):
                if row:  # a row of empty fields is an empty document, but an empty line is not
                    yield []
            elif len(row) < width or any(map(str.strip, row[width:])):
                raise UnreadableError(
                    f"{file}, line {start} has {len(row)} fields, and the header has {width}",
                    f"Put text that holds {header.separator!r} or a line break in double quotes"
                    + other_way,
                )
            elif width == 1 or not _is_header_again(row, header, f"{file}, line {start}"):
                yield as_document([row[column] for column in columns], file, options.encoding)
            start = end + 1
    except csv.Error as error:
        raise UnreadableError(
            f"{file}, line {start}: broken CSV ({error})",
            f"Close each quote, and double any quote inside a quoted field{other_way}",
        ) from error


def _is_escaped(sample: list[str], header: Header, file: File, options: ReadOptions) -> bool:
    if options.escapes or options.quoting:
        return options.escapes == "backslash"
    text = "".join(sample)
    return escapes.are_used(text, header.separator, len(text) >= SAMPLE_CHARACTERS, file)


def _is_header_again(row: list[str], header: Header, where: str) -> bool:
    """The header comes again where several files were joined."""
    first = row[0].lstrip("\ufeff").strip('"')
    if first not in header.names:
        return False
    names = [first, *row[1 : len(header.names)]]
    if names != header.names and sorted(names) == sorted(header.names):
        raise UserError(f"{where} is a header with another order. Keep the tables in two files.")
    return names == header.names


def _take(lines: Iterator[str], characters: int) -> list[str]:
    taken = []
    for line in lines:
        taken.append(line)
        characters -= len(line)
        if characters <= 0:
            break
    return taken


def _is_unquoted(sample: list[str], width: int) -> bool:
    """Whether each line is a whole row, and some quote is where no CSV writer would put it."""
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
