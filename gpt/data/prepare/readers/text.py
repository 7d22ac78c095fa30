"""Text files: one document, or several between separators."""

import itertools
import re
from collections.abc import Iterator
from operator import itemgetter

from gpt.data.prepare.documents import Document, ReadOptions, same_name
from gpt.data.prepare.readers.file import File
from gpt.data.tokenizer import END_OF_TEXT
from gpt.errors import UserError

HEAD_CHARACTERS = 2**16
JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:')
# The marker where it separates, and is not merely mentioned between spaces or quotes.
_MARKER = re.escape(END_OF_TEXT)
USED_MARKER = re.compile(rf"""{_MARKER}(?:(?<![ "'`(]{_MARKER})|(?![ "'`).,]))""")


def read_text(file: File, options: ReadOptions) -> Iterator[Document]:
    chunks = file.chunks(options.encoding)
    head = next(chunks, "")
    kind = _record_format(head[:HEAD_CHARACTERS], options.text_columns[0])
    if kind and not options.format:
        raise UserError(
            f"{file} seems to hold records, and its name does not say so. Add --format {kind}, or "
            "--format text to take it as it is."
        )
    chunks = itertools.chain([head], chunks)
    if options.separator:
        number = 0
        for number, parts in itertools.groupby(_numbered(chunks, options.separator), itemgetter(0)):  # noqa: B007
            yield map(itemgetter(1), parts)
        if file.is_pipe and not number:  # other files are searched before any is tokenised
            raise unused_separator(options.separator, file)
    else:
        yield chunks if options.separator == "" else _refusing_markers(chunks, file)


def has_separator(file: File, options: ReadOptions) -> bool:
    chunks = itertools.chain(file.chunks(options.encoding), ["\n."])  # one at the end counts too
    return any(number for number, _ in _numbered(chunks, options.separator or ""))


def unused_separator(separator: str | None, where: object) -> UserError:
    return UserError(
        f"--separator {separator!r} divides nothing in {where}. It has to be a whole line of a "
        "text file, or a token such as <|endoftext|>. Check its spelling, or drop the option."
    )


def _record_format(head: str, column: str) -> str | None:
    """The format of a supposed text file that starts like JSON records or a table."""
    if JSON_START.match(head) and (f'"{column}"'.lower() in head.lower() or "}\n{" in head):
        return "jsonl"
    first_line = head.lstrip("\n").partition("\n")[0]
    for mark in "\t,;":
        names = [name.strip('"') for name in first_line.split(mark)]
        is_header = len(names) > 1 and all(re.fullmatch(r"([\w.-]+( [\w.-]+)?)?", n) for n in names)
        if is_header and any(same_name(name, column) for name in names):
            return "tsv" if mark == "\t" else "csv"
    return None


def _refusing_markers(chunks: Iterator[str], file: File) -> Iterator[str]:
    for chunk in chunks:
        if END_OF_TEXT in chunk and USED_MARKER.search(chunk):
            raise UserError(
                f"{file} has {END_OF_TEXT} between its parts. Add --separator '{END_OF_TEXT}' to "
                "make each a document, or --separator '' to keep it as text."
            )
        yield chunk


def _numbered(chunks: Iterator[str], separator: str) -> Iterator[tuple[int, str]]:
    """Split the chunks at separators, and yield each part with the number of its document."""
    pattern = rf"^[ \t]*{re.escape(separator)}[ \t]*(?:\n|\Z)"
    if re.fullmatch("<.+>", separator):  # a special token, which may also stand within a line
        pattern += rf"|{re.escape(separator)}\n?"
    split = re.compile(pattern, re.MULTILINE).split
    number = 0
    rest = ""
    for chunk in chunks:
        *whole, last = split(rest + chunk)
        for text in whole:
            yield number, text
            number += 1
        # A chunk that ends within a line may end within a separator.
        kept = 0 if last.endswith("\n") else min(len(last), len(separator) + 1)
        rest = last[len(last) - kept :]
        if len(last) > kept:
            yield number, last[: len(last) - kept]
    if rest:
        yield number, rest
