"""The first half of `gptlab prepare`: tokenise every document into one file, resumably.

The spool is three files. `tokens` has the documents in order, `index` has each one's end and
checksum, and `progress.json` says how much of both is safely on disk.
"""

import hashlib
import itertools
import os
import struct
import time
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from pydantic import BaseModel

from gpt import console, files
from gpt.data.prepare.documents import Document, Source
from gpt.data.text_pieces import PIECE_CHARACTERS, cut
from gpt.data.tokenizer import Tokenizer

INDEX_ENTRY = np.dtype([("end", "<i8"), ("checksum", "<u4")])
WHITE_SPACE = b" \t\n\r\f\v"  # which the checksum ignores
BATCH_CHARACTERS = 2**18
SECONDS_BETWEEN_SAVES = 5.0


class SpoolState(BaseModel):
    job: str
    source: int = 0
    pieces: int = 0  # those of that source that are done
    tokens: int = 0
    documents: int = 0
    empty_documents: int = 0
    checksum: int = 0  # of the document in progress


class Piece(NamedTuple):
    source: int
    number: int
    text: str  # empty for an empty document
    is_last: bool


def fill_spool(
    folder: Path, sources: list[Source], tokenizer: Tokenizer, workers: int, limit: int | None
) -> SpoolState:
    """Tokenise until the sources end, or until a document's end reaches `limit` tokens."""
    versions = [(source.name, source.version) for source in sources]
    job = repr((tokenizer.name, limit, versions, WHITE_SPACE))
    state = _earlier_state(folder, hashlib.sha256(job.encode()).hexdigest())
    if state.source == len(sources):
        return state

    with (
        (folder / "tokens").open("ab") as tokens,
        (folder / "index").open("ab") as index,
        console.progress(limit or len(sources)) as show,
    ):
        tokens.truncate(2 * state.tokens)
        index.truncate(INDEX_ENTRY.itemsize * state.documents)
        started = saved = shown = time.monotonic()
        tokens_before = state.tokens
        for batch in _encode(_pieces(sources, state.source, state.pieces), tokenizer, workers):
            if not _append(batch, state, tokens, index, limit):
                break
            now = time.monotonic()
            if now > saved + SECONDS_BETWEEN_SAVES:
                _save(folder, state, tokens, index)
                saved = now
            if now > shown + 0.2:
                shown = now
                rate = (state.tokens - tokens_before) / (now - started)
                show(
                    state.tokens if limit else state.source,
                    f"file {state.source + 1:,}/{len(sources):,}  {state.documents:,} documents  "
                    f"{state.tokens:,} tokens  {rate:,.0f} tokens/s",
                )
        state.source = len(sources)
        _save(folder, state, tokens, index)
    return state


def _earlier_state(folder: Path, job: str) -> SpoolState:
    path = folder / "progress.json"
    if path.exists():
        state = SpoolState.model_validate_json(path.read_bytes())
        if state.job == job:
            console.say(f"Continuing an interrupted job after {state.tokens:,} tokens")
            return state
        console.say("The sources or options differ from the interrupted job's; starting afresh")
        path.unlink()
    return SpoolState(job=job)


def _save(folder: Path, state: SpoolState, *streams: IO[bytes]) -> None:
    for stream in streams:
        stream.flush()
        os.fsync(stream.fileno())
    files.write_whole(folder / "progress.json", state.model_dump_json())


def _append(
    batch: list[tuple[Piece, bytes]],
    state: SpoolState,
    tokens: IO[bytes],
    index: IO[bytes],
    limit: int | None,
) -> bool:
    """Write a batch, and return whether more tokens are wanted."""
    # The loop uses local variables, because setting a field of `state` is slow.
    count = state.tokens
    checksum = state.checksum
    entries = []
    empty = 0
    wanted = True
    for piece, encoded in batch:
        tokens.write(encoded)
        count += len(encoded) // 2
        checksum = zlib.crc32(piece.text.encode().translate(None, WHITE_SPACE), checksum)
        if not piece.text:
            empty += 1
        elif piece.is_last:
            entries.append(struct.pack("<qI", count, checksum))
            checksum = 0
            if limit and count >= limit:
                wanted = False
                break
    index.write(b"".join(entries))
    state.source = piece.source
    state.pieces = piece.number + 1
    state.tokens = count
    state.checksum = checksum
    state.documents += len(entries)
    state.empty_documents += empty
    return wanted


def _pieces(sources: list[Source], first_source: int, done: int) -> Iterator[Piece]:
    for position, source in enumerate(sources[first_source:], first_source):
        parts = (part for document in source.documents() for part in _parts(document, source.name))
        skip = done if position == first_source else 0
        for number, (text, is_last) in itertools.islice(enumerate(parts), skip, None):
            yield Piece(position, number, text, is_last)


def _parts(document: Document, origin: str) -> Iterator[tuple[str, bool]]:
    """A document's pieces, each with whether it is the last. White space alone is empty."""
    pieces = cut(document, PIECE_CHARACTERS, origin)
    current = next(pieces, "")
    is_blank = current.isspace()
    for following in pieces:
        yield current, False
        current = following
        is_blank = False
    yield ("" if is_blank else current), True


def _encode(
    pieces: Iterator[Piece], tokenizer: Tokenizer, workers: int
) -> Iterator[list[tuple[Piece, bytes]]]:
    """Encode batches on threads (tiktoken releases the GIL), in order and only a few ahead."""
    end = struct.pack("<H", tokenizer.end_of_text)

    def encode(batch: list[Piece]) -> list[tuple[Piece, bytes]]:
        encoded = []
        for piece in batch:
            ids = tokenizer.encode(piece.text).tobytes() if piece.text else b""
            encoded.append((piece, ids + end if ids and piece.is_last else ids))
        return encoded

    with ThreadPoolExecutor(workers) as pool:
        ahead: deque[Future[list[tuple[Piece, bytes]]]] = deque()
        for batch in _batches(pieces):
            ahead.append(pool.submit(encode, batch))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + 64  # so that tiny documents fill a batch too
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
