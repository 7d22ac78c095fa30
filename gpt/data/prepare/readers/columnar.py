"""Parquet and Arrow, a batch of rows at a time."""

import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from gpt.data.prepare.documents import Document, ReadOptions, as_document, find_column
from gpt.data.prepare.readers.file import File

ROWS = 256


def read_parquet(file: File, options: ReadOptions) -> Iterator[Document]:
    import pyarrow.parquet

    with _on_disk(file) as stream:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        names = table.schema_arrow.names
        columns = [find_column(names, wanted, file) for wanted in options.text_columns]
        batches = table.iter_batches(ROWS, columns=columns, use_threads=False)
        yield from _documents(batches, columns, file, options)


def read_arrow(file: File, options: ReadOptions) -> Iterator[Document]:
    import pyarrow.ipc

    with _on_disk(file) as stream:
        is_stream = stream.read(6) != b"ARROW1"  # as `datasets` writes them
        stream.seek(0)
        table = pyarrow.ipc.open_stream(stream) if is_stream else pyarrow.ipc.open_file(stream)
        columns = [find_column(table.schema.names, wanted, file) for wanted in options.text_columns]
        batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        yield from _documents(batches, columns, file, options)


def _documents(
    batches: Iterable[Any], columns: list[str], file: File, options: ReadOptions
) -> Iterator[Document]:
    parts = (batch.slice(row, ROWS) for batch in batches for row in range(0, len(batch), ROWS))
    rows = (row for part in parts for row in zip(*(part[name].to_pylist() for name in columns)))
    for number, row in enumerate(rows, 1):
        yield as_document(row, f"{file}, row {number}", options.encoding)


@contextmanager
def _on_disk(file: File) -> Iterator[IO[bytes]]:
    """These formats need to seek, so a compressed, archived or piped file is copied to disk."""
    import pyarrow

    with file.opened() as stream, ExitStack() as stack:
        if type(stream) is not io.BufferedReader or not stream.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        try:
            yield stream
        except (UnicodeError, pyarrow.ArrowException) as error:
            raise file.damaged(error) from error
