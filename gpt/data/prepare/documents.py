"""What every reader of text shares: a document, its source, and the choice of a column."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpt.errors import UserError

Document = Iterable[str]
"""A document's text in chunks, so that a huge one is never held whole."""

MAX_RECORD_CHARACTERS = 2**25


@dataclass(frozen=True)
class Source:
    name: str
    documents: Callable[[], Iterator[Document]]
    version: str = ""
    """Changes when the content does, which tells an interrupted job that it cannot continue."""


@dataclass(frozen=True)
class ReadOptions:
    text_column: str | Sequence[str] = ("text",)
    encoding: str = "utf-8"
    format: str | None = None
    """If None, each file's suffix decides."""
    separator: str | None = None
    """The line between a text file's documents. With "", each file is one document."""
    quoting: str | None = None
    escapes: str | None = None
    skip_unreadable: bool = False
    subset: str | None = None
    split: str | None = None
    revision: str | None = None

    @cached_property
    def text_columns(self) -> list[str]:
        names = [self.text_column] if isinstance(self.text_column, str) else self.text_column
        return list(dict.fromkeys(names))


class UnreadableError(UserError):
    """A broken file, which --skip-unreadable may leave out."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"{problem}. {remedy}, or leave the file out with --skip-unreadable.")
        self.problem = problem


def find_column(columns: Iterable[str], wanted: str, where: object) -> str:
    """The column with exactly this name, or else the only one that differs in letter case."""
    columns = list(columns)
    matches = [name for name in columns if name == wanted]
    if not matches:
        matches = [name for name in columns if same_name(name, wanted)]
    if len(matches) != 1:
        raise UserError(column_problem(columns, wanted, where, is_repeated=bool(matches)))
    return matches[0]


def column_problem(columns: list[str], wanted: str, where: object, *, is_repeated: bool) -> str:
    found = ", ".join(f"{name!r:.40}" for name in columns[:20]) or "none"
    return (
        f"{where} has {'more than one' if is_repeated else 'no'} column {wanted!r}. Columns found: "
        f"{found}. Name the one that holds the text with --text-column."
    )


def record_document(record: Mapping[str, object], options: ReadOptions, where: object) -> Document:
    values = [
        record[name if name in record else find_column(record, name, where)]
        for name in options.text_columns
    ]
    return as_document(values, where, options.encoding)


def as_document(values: Iterable[object], where: object, encoding: str) -> Document:
    """The values of a record's text columns, with a blank line between them."""
    texts = [_as_text(value, where, encoding) for value in values]
    return ["\n\n".join(text for text in texts if text and not text.isspace())]


def _as_text(value: object, where: object, encoding: str) -> str:
    """One value of a record as text, with Unix line ends."""
    if isinstance(value, bytes):
        try:
            value = value.decode(encoding)
        except UnicodeError as error:
            remedy = "Name another column with --text-column, or their encoding with --encoding"
            raise UnreadableError(f"{where}: the bytes are not {encoding} text", remedy) from error
    if value != value:  # NaN, which pandas writes for a missing value
        return ""
    if not isinstance(value, str | None):
        raise UserError(
            f"{where}: the text column holds {value!r:.40}, not text. Name the right column with "
            "--text-column, or save one record for each text."
        )
    if value and not is_unicode(value):
        raise UnreadableError(f"{where}: the text has half of a surrogate pair", "Mend it")
    return value.replace("\r\n", "\n") if value else ""


def same_name(name: str, wanted: str) -> bool:
    return name.strip().casefold() == wanted.strip().casefold()


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
