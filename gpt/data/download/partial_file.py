"""A file that arrives in pieces, with a journal beside it that says how far each has come."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpt import files

# Each piece is one request. Smaller ones would hit the Hub's rate limit, and larger ones would
# keep the hashing waiting for the first.
PIECE_BYTES = 2**26
JOURNAL_ENTRY = struct.Struct("<QQ")


@dataclass
class Piece:
    """The bytes from `position` up to `stop` are still to come."""

    number: int
    position: int
    stop: int

    @property
    def missing(self) -> int:
        return max(0, self.stop - self.position)

    def pack(self) -> bytes:
        return JOURNAL_ENTRY.pack(min(self.position, self.stop), self.stop)


class PartialFile:
    """Several threads may fill it at once, each with a piece of its own."""

    def __init__(self, path: Path, size: int, *, in_order: bool) -> None:
        """Resume from what is at `path`. A file filled `in_order` is resumed from its length."""
        self.path = path
        self.size = size
        self.journal = path.with_name(f"{path.name}.journal")
        self._piece_bytes = max(1, size) if in_order else PIECE_BYTES
        if in_order or not path.exists():
            self.journal.unlink(missing_ok=True)
        path.touch()
        self.pieces = self._read_journal() or self._divide(start=path.stat().st_size)

    @property
    def missing(self) -> int:
        return sum(piece.missing for piece in self.pieces)

    @property
    def first_gap(self) -> int:
        """Every byte before this one has arrived."""
        for piece in self.pieces:
            position = piece.position  # read only once, because another thread moves it
            if position < piece.stop:
                return position
        return self.size

    def join_pieces(self) -> None:
        self.pieces = [Piece(0, self.first_gap, self.size)]

    def clear(self) -> None:
        self.path.write_bytes(b"")
        self.journal.unlink(missing_ok=True)
        self.pieces = self._divide(start=0)

    def write_journal(self) -> None:
        files.write_whole(self.journal, b"".join(piece.pack() for piece in self.pieces))

    @contextmanager
    def appending(self, piece: Piece) -> Iterator[Callable[[memoryview], None]]:
        """Yield a function that adds to `piece`, so that a kill at any moment loses nothing."""
        with (
            files.writing(self.path),
            self.path.open("r+b", buffering=0) as content,
            self.journal.open("r+b", buffering=0) as journal,
        ):

            def append(data: memoryview) -> None:
                while data:
                    written = os.pwrite(content.fileno(), data, piece.position)
                    piece.position += written
                    os.pwrite(journal.fileno(), piece.pack(), piece.number * JOURNAL_ENTRY.size)
                    data = data[written:]

            yield append

    def _divide(self, start: int) -> list[Piece]:
        step = self._piece_bytes
        starts = enumerate(range(start, self.size, step))
        return [Piece(number, first, min(first + step, self.size)) for number, first in starts]

    def _read_journal(self) -> list[Piece]:
        """No pieces if the journal is missing or damaged. The checksum catches any wrong bytes."""
        with suppress(FileNotFoundError, struct.error):
            entries = list(JOURNAL_ENTRY.iter_unpack(self.journal.read_bytes()))
            if all(position <= stop <= self.size for position, stop in entries):
                return [Piece(number, *entry) for number, entry in enumerate(entries)]
        return []
