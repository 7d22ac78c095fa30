"""Token files: memory-mapped safetensors files with one 1-D uint16 tensor named `tokens`."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from gpt.config import Slice
from gpt.data.tokenizer import Tokens
from gpt.errors import UserError

HEADER_BYTES = 120  # of the files that we write
MAX_HEADER_BYTES = READ_BYTES = 2**20
CONVERT_HINT = "`gptlab convert` takes the token files of nanoGPT, llm.c and build-nanogpt."
DAMAGE_HINT = "Download or prepare it again."
SAMPLE_BLOCKS, SAMPLE_BLOCK_TOKENS = 512, 2**14


@dataclass(frozen=True)
class TokenFile:
    path: Path
    tokens: Tokens
    vocab_size: int

    @classmethod
    def open(cls, path: Path, vocab_size: int = 2**16) -> "TokenFile":
        offset, count = locate_tokens(path)
        tokens = np.memmap(path, "<u2", "r", offset, (count,)) if count else np.empty(0, "<u2")
        return cls(path, np.asarray(tokens), vocab_size)

    def __len__(self) -> int:
        return len(self.tokens)

    def count_sequences(self, length: int, part: Slice | None = None) -> int:
        """Whole sequences in the file or a part of it. The last needs one more token to predict."""
        start, tokens = (part.start, part.tokens) if part else (0, len(self))
        return max(0, min(tokens, len(self) - 1 - start)) // length

    def sequences(
        self, indices: NDArray[np.int64], length: int, start: int = 0
    ) -> NDArray[np.int64]:
        return self.rows(start + indices * length, length)

    def rows(self, starts: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """A row for each start, of `length` + 1 tokens: a sequence, and the token after it."""
        positions = starts[:, None] + np.arange(length + 1)
        return self._checked(self.tokens[positions]).astype(np.int64)

    def check_ids(self, part: Slice) -> None:
        self._checked(self.tokens[part.start : part.stop + 1])

    def fingerprint(self) -> str:
        """Identify the file, and check its ids, by its length and at most 16 MiB of its tokens."""
        digest = hashlib.sha256(str(len(self)).encode())
        last = max(0, len(self) - SAMPLE_BLOCK_TOKENS)
        for start in sorted({last * i // (SAMPLE_BLOCKS - 1) for i in range(SAMPLE_BLOCKS)}):
            digest.update(self._checked(self.tokens[start : start + SAMPLE_BLOCK_TOKENS]).tobytes())
        return digest.hexdigest()[:32]

    def checksum(self) -> str:
        """The SHA-256 of all tokens. They are read in blocks, which keeps memory use low."""
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            file.seek(locate_tokens(self.path)[0])
            for start in range(0, self.tokens.nbytes, READ_BYTES):
                digest.update(file.read(min(READ_BYTES, self.tokens.nbytes - start)))
        return digest.hexdigest()

    def _checked(self, ids: Tokens) -> Tokens:
        highest = ids.max(initial=0)
        if highest >= self.vocab_size:
            raise UserError(
                f"{self.path} holds token id {highest}, beyond the vocabulary of "
                f"{self.vocab_size:,}. Set data.tokenizer and model.vocab_size to match the "
                "tokenizer that made the file, or prepare it again."
            )
        return ids


def locate_tokens(path: Path) -> tuple[int, int]:
    """The byte offset of the tokens, and their number."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. `gptlab prepare` makes token files from text.")
    offset, count = read_header(path)
    missing = offset + 2 * count - path.stat().st_size
    if missing > 0:
        raise UserError(f"{path} is truncated: {missing:,} bytes are missing. {DAMAGE_HINT}")
    return offset, count


def read_header(path: Path) -> tuple[int, int]:
    """The offset and the number of tokens according to the header. The file may be incomplete."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(header_bytes if header_bytes < MAX_HEADER_BYTES else 0))
            if "tokens" not in header:
                names = ", ".join(sorted(header.keys() - {"__metadata__"})[:5])
                raise UserError(f"{path} has no tensor named tokens, only: {names}. Rename it.")
            dtype = header["tokens"]["dtype"]
            shape = [int(size) for size in header["tokens"]["shape"]]
            offset = 8 + header_bytes + int(header["tokens"]["data_offsets"][0])
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path} is truncated or not a safetensors file. {DAMAGE_HINT} {CONVERT_HINT}"
            ) from error
    if dtype != "U16" or len(shape) != 1:
        raise UserError(
            f"{path}: tokens has dtype {dtype} and shape {shape}. Save it as 1-D uint16 (U16)."
        )
    return offset, shape[0]


@contextmanager
def token_writer(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file to stream uint16 tokens into. The header is filled in once they are counted."""
    with path.open("wb") as file:
        file.seek(8 + HEADER_BYTES)
        yield file
        size = file.tell() - 8 - HEADER_BYTES
        header = {"tokens": {"dtype": "U16", "shape": [size // 2], "data_offsets": [0, size]}}
        file.seek(0)
        file.write(HEADER_BYTES.to_bytes(8, "little"))
        file.write(json.dumps(header).ljust(HEADER_BYTES).encode())
