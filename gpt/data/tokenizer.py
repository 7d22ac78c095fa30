"""What gptlab needs from a tokenizer, and the two that it has: GPT-2's and plain bytes."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt import files
from gpt.data.text_pieces import cut
from gpt.errors import UserError
from gpt.hub_client import hub_reason

Tokens = NDArray[np.uint16]

END_OF_TEXT = "<|endoftext|>"
GPT2_REPO = "openai-community/gpt2"
GPT2_REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
GPT2_DIGEST = "0ffec638c558c04f8109a85e6f929045ccc4dfd3c19dacd20700b60cef5b5575"
VOCABULARY_VARIABLE = "GPTLAB_VOCABULARY"


@dataclass(frozen=True)
class Tokenizer:
    name: str
    symbols: list[bytes]
    """The bytes that each id stands for. They are empty for the end of text."""
    encode: Callable[[str], Tokens]
    """A literal <|endoftext|> is encoded as ordinary text, and not as the special token."""
    end_of_text: int
    other_ends: tuple[int, ...] = ()
    """Added tokens at which sampling also stops."""

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.symbols[i] for i in ids if i < len(self.symbols))


def load_tokenizer(name: str, folder: Path | None = None, *, download: bool = True) -> Tokenizer:
    """GPT-2's vocabulary comes from `folder`, else $GPTLAB_VOCABULARY, else the Hub."""
    if name == "bytes":
        return _bytes_tokenizer()
    return _gpt2_tokenizer(gpt2_file("vocab.json", folder, download=download))


def _bytes_tokenizer() -> Tokenizer:
    def encode(text: str) -> Tokens:
        return np.frombuffer(text.encode(), np.uint8).astype(np.uint16)

    symbols = [bytes([byte]) for byte in range(256)]
    return Tokenizer("bytes", [*symbols, b""], encode, end_of_text=len(symbols))


def _gpt2_tokenizer(vocabulary: Path) -> Tokenizer:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    symbols = _read_symbols(vocabulary)
    ranks = {symbol: rank for rank, symbol in enumerate(symbols)}
    bpe = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})

    def encode(text: str) -> Tokens:
        parts = [bpe.encode_to_numpy(piece, disallowed_special=()) for piece in cut([text])]
        return np.concatenate(parts or [np.empty(0, np.uint32)]).astype(np.uint16)

    return Tokenizer("gpt2", [*symbols, b""], encode, end_of_text=len(symbols))


def gpt2_file(name: str, folder: Path | None = None, *, download: bool = True) -> Path:
    """Find vocab.json or merges.txt, without the network when it is in the Hub's cache."""
    named = folder or os.environ.get(VOCABULARY_VARIABLE)
    if named:
        path = Path(named, name)
        if not path.is_file():
            raise UserError(f"{named} has no {name}. Copy it there from {GPT2_REPO} on the Hub.")
        return path

    from huggingface_hub import hf_hub_download

    try:
        return Path(
            hf_hub_download(GPT2_REPO, name, revision=GPT2_REVISION, local_files_only=not download)
        )
    except Exception as error:  # the client passes on whatever its HTTP library raises
        raise UserError(
            f"Cannot fetch GPT-2's {name} from the Hub ({hub_reason(error)}). Check the network, "
            f"or set {VOCABULARY_VARIABLE} to a folder with {GPT2_REPO}'s vocab.json and "
            "merges.txt."
        ) from error


def byte_spellings() -> list[str]:
    """The character that stands for each byte in a byte-level vocab.json.

    Visible Latin-1 characters stand for themselves, and the rest take U+0100 onwards.
    """
    spare = map(chr, range(256, 512))
    return [chr(b) if chr(b).isprintable() and b != 32 else next(spare) for b in range(256)]


def gpt2_words(ids: Any) -> list[str] | None:
    """The words of a vocab.json in the order of their ids, if they are GPT-2's."""
    with suppress(ValueError, TypeError, AttributeError):
        words = sorted(set(ids) - {END_OF_TEXT}, key=ids.get)
        if hashlib.sha256(" ".join(words).encode()).hexdigest() == GPT2_DIGEST:
            return words
    return None


def _read_symbols(path: Path) -> list[bytes]:
    latin1 = {ord(spelling): byte for byte, spelling in enumerate(byte_spellings())}
    with suppress(ValueError):
        words = gpt2_words(files.parse_json(path.read_bytes()))
        if words:
            return [word.translate(latin1).encode("latin-1") for word in words]
    raise UserError(f"{path} is not GPT-2's vocabulary. Replace it with that of {GPT2_REPO}.")
