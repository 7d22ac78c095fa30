"""Read documents from the files that people have."""

from collections.abc import Callable, Iterator

from gpt.data.prepare.documents import Document, ReadOptions
from gpt.data.prepare.readers.columnar import read_arrow, read_parquet
from gpt.data.prepare.readers.delimited import read_table
from gpt.data.prepare.readers.file import File
from gpt.data.prepare.readers.json_records import read_json
from gpt.data.prepare.readers.text import read_text

# By suffix, or by the value of --format. Any other file is text.
READERS: dict[str, Callable[[File, ReadOptions], Iterator[Document]]] = {
    "jsonl": read_json,
    "ndjson": read_json,
    "json": read_json,
    "csv": read_table,
    "tsv": read_table,
    "parquet": read_parquet,
    "arrow": read_arrow,
}


def read_documents(file: File, options: ReadOptions) -> Iterator[Document]:
    return READERS.get(options.format or file.format, read_text)(file, options)
