"""Read documents from the files that people have: text, JSON Lines, CSV and Parquet."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gpt.errors import UserError, first_line

Document = Iterable[str]
"""A document's text in chunks, so that a huge one is never held whole."""

CHUNK_CHARACTERS = 2**20
MAX_RECORD_CHARACTERS = 2**25
MAX_TITLE_LINES = 20


@dataclass(frozen=True)
class Source:
    name: str
    documents: Callable[[], Iterator[Document]]
    version: str = ""
    """Changes when the content does, which tells an interrupted job that it cannot continue."""


@dataclass(frozen=True)
class ReadOptions:
    text_column: str = "text"
    encoding: str = "utf-8"


def read_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    return READERS.get(format_of(path), _read_text)(path, options)


def format_of(path: Path) -> str:
    """The suffix that tells what the file holds once it is decompressed."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def find_column(columns: Iterable[str], wanted: str, where: str) -> str:
    columns = list(columns)
    matches = [name for name in columns if name == wanted] or [
        name for name in columns if _same_name(name, wanted)
    ]
    if len(matches) != 1:
        found = ", ".join(f"{name!r:.40}" for name in columns[:20]) or "none"
        raise UserError(
            f"{where} has {'more than one' if matches else 'no'} column {wanted!r}. Columns found: "
            f"{found}. Name the one that holds the text with --text-column."
        )
    return matches[0]


def as_document(value: object, where: str) -> Document:
    """A record's text, with Windows line ends read as they are in a text file."""
    if not isinstance(value, str | None):
        raise UserError(
            f"{where}: the text column holds a {type(value).__name__}, not text. Name the right "
            "column with --text-column."
        )
    if value and not _is_unicode(value):
        raise UserError(f"{where}: the text has half of a surrogate pair. Mend or remove it.")
    return [value.replace("\r\n", "\n") if "\r" in value else value] if value else []


def _same_name(name: str, wanted: str) -> bool:
    return name.strip().casefold() == wanted.strip().casefold()


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def _open(path: Path) -> IO[bytes]:
    opener = OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")


def _decoded(path: Path, encoding: str, read: Callable[[IO[str]], str]) -> Iterator[str]:
    """What `read` returns until the file ends, with Unix line ends and no byte-order mark."""
    remedy = "Name its encoding with --encoding (cp1252 or utf-16, say), or leave the file out."
    line = 1
    try:
        # Bad bytes come through as lone surrogates, so that the message can give their line.
        with io.TextIOWrapper(_open(path), encoding, "surrogateescape") as file:
            while text := read(file):
                if "\0" in text or not _is_unicode(text):
                    bad = next(i for i, c in enumerate(text) if c == "\0" or not _is_unicode(c))
                    line += text.count("\n", 0, bad)
                    raise UserError(f"{path}, line {line}: not {encoding.upper()} text. {remedy}")
                yield text.removeprefix("\ufeff") if line == 1 else text
                line += text.count("\n")
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding.upper()} text. {remedy}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read {path}: {first_line(error)}. Fetch it again, or leave it out.")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    for line in _decoded(path, encoding, lambda file: file.readline(MAX_RECORD_CHARACTERS)):
        if len(line) >= MAX_RECORD_CHARACTERS - 1:
            raise UserError(
                f"{path} has a line of over {MAX_RECORD_CHARACTERS:,} characters, the limit for "
                "one record. Split it, or save it as a text file, which may have any size."
            )
        yield line


def _read_text(path: Path, options: ReadOptions) -> Iterator[Document]:
    yield _decoded(path, options.encoding, lambda file: file.read(CHUNK_CHARACTERS))


def _read_json_lines(path: Path, options: ReadOptions) -> Iterator[Document]:
    column, name = options.text_column, str(path)
    for number, line in enumerate(_lines(path, options.encoding), 1):
        if line.isspace() or not line:
            continue
        where = f"{name}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{where}: broken JSON ({getattr(error, 'msg', 'too deep or too long')}). Each "
                'line should be one object, such as {"text": "..."}. Mend or remove the line.'
            ) from error
        if not isinstance(record, dict):
            raise UserError(f'{where} is not an object. Write one {{"text": "..."}} per line.')
        key = column if column in record else find_column(record, column, where)
        yield as_document(record[key], where)


def _read_table(path: Path, options: ReadOptions) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _lines(path, options.encoding)
    titles, header, separator = _find_header(path, lines, options.text_column)
    column = header.index(find_column(header, options.text_column, str(path)))
    rows = csv.reader(lines, delimiter=separator[0], skipinitialspace=" " in separator, strict=True)
    start = titles + 2
    try:
        for row in rows:
            where, start = f"{path}, line {start}", titles + 2 + rows.line_num
            if not "".join(row).strip():
                yield from [[]] if row else []
            elif len(row) <= column or "".join(row[len(header) :]).strip():
                raise UserError(
                    f"{where} has {len(row)} fields, and the header has {len(header)}. Put text "
                    f"that holds {separator[0]!r} or a line break in double quotes."
                )
            else:
                yield [row[column]]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start}: broken CSV ({error}). Close each quote, and double any quote "
            "inside a quoted field."
        ) from error


def _find_header(path: Path, lines: Iterator[str], wanted: str) -> tuple[int, list[str], str]:
    """Consume lines up to the first that names the text column, under any usual separator.

    If the header has a space after each separator, that space is part of it.
    """
    separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    widest: list[str] = []
    for titles, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES + 1)):
        splits = {
            mark + " " * (f"{mark} " in line): next(
                csv.reader([line], delimiter=mark, skipinitialspace=True)
            )
            for mark in separators
        }
        for separator, fields in sorted(splits.items(), key=lambda split: -len(split[1])):
            # A lone "text" below a row of several fields is a value, and that row the header.
            if any(_same_name(f, wanted) for f in fields) and len(fields) >= min(2, len(widest)):
                while not fields[-1].strip():
                    fields.pop()
                return titles, fields, separator
        if len(widest) < 2:
            named = ([field for field in fields if field.strip()] for fields in splits.values())
            widest = max([widest, *named], key=len)
    if widest:
        find_column(widest, wanted, str(path))
    return 0, [wanted], ","


def _read_parquet(path: Path, options: ReadOptions) -> Iterator[Document]:
    import pyarrow
    import pyarrow.parquet

    try:
        with _open(path) as stream:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            column = find_column(file.schema_arrow.names, options.text_column, str(path))
            batches = file.iter_batches(256, columns=[column], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, 1):
                yield as_document(value, f"{path}, row {number}")
    except (OSError, EOFError, UnicodeError, pyarrow.ArrowException) as error:
        raise _unreadable(path, error) from error


READERS: dict[str, Callable[[Path, ReadOptions], Iterator[Document]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json_lines,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
}
