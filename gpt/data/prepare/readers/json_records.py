"""JSON: objects one after another in any layout, or one list of objects or strings."""

import json
import re
from collections.abc import Iterator

from gpt.data.prepare.documents import (
    MAX_RECORD_CHARACTERS,
    Document,
    ReadOptions,
    UnreadableError,
    as_document,
    record_document,
)
from gpt.data.prepare.readers.file import File
from gpt.errors import UserError

NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")  # files that were joined may each have a byte-order mark
LONGEST_WORD = 16  # an error this near to the buffer's end may only mean that more must be read


def read_json(file: File, options: ReadOptions) -> Iterator[Document]:
    stream = _Stream(file, options.encoding)
    is_list = stream.take("[")
    while stream.peek() != ("]" if is_list else ""):
        record = stream.value()
        if isinstance(record, dict):
            yield record_document(record, options, stream)
        elif is_list and isinstance(record, str | None):
            yield as_document([record], stream, options.encoding)
        else:
            raise UserError(f'{stream} is not an object. Write each record as {{"text": "..."}}.')
        if is_list and not stream.take(",") and stream.peek() != "]":
            raise stream.broken("a comma or the list's end is missing")
    if is_list and stream.take("]") and stream.peek():
        raise stream.broken("more follows the list")


class _Stream:
    """Hands `json` one value at a time, so that a list of any length takes little memory.

    `str(stream)` gives the file and line of the latest value, for messages.
    """

    def __init__(self, file: File, encoding: str) -> None:
        self.file = file
        self.chunks = file.chunks(encoding)
        self.decode = json.JSONDecoder().raw_decode
        self.text = ""  # the buffer
        self.start = 0  # of the latest value in the buffer
        self.position = 0  # of the first character that has not been used
        self.lines_before = 0

    def __str__(self) -> str:
        line = 1 + self.lines_before + self.text.count("\n", 0, self.start)
        return f"{self.file}, line {line}"

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            found = NOT_SPACE.search(self.text, self.position)
            if found:
                self.start = self.position = found.start()
                return found[0]
            self.position = len(self.text)
            if not self._read_on():
                return ""

    def take(self, mark: str) -> bool:
        is_there = self.peek() == mark
        if is_there:
            self.position += 1
        return is_there

    def value(self) -> object:
        while True:
            try:
                value, self.position = self.decode(self.text, self.position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self.text) - LONGEST_WORD
                if not (is_near_end or "Unterminated" in error.msg) or not self._read_on():
                    raise self.broken(error.msg) from error
            except (ValueError, RecursionError) as error:
                raise self.broken("too deep or too long") from error
            else:
                return value

    def broken(self, how: str) -> UnreadableError:
        return UnreadableError(f"{self}: broken JSON ({how})", "Mend or remove that record")

    def _read_on(self) -> bool:
        if len(self.text) - self.position > MAX_RECORD_CHARACTERS:
            raise self.file.too_long()
        chunk = next(self.chunks, "")
        if not chunk:
            return False
        self.lines_before += self.text.count("\n", 0, self.position)
        self.text = self.text[self.position :] + chunk
        self.start = self.position = 0
        return True
