"""A file on disk or in an archive, as bytes and as text."""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from gpt.data.prepare.documents import MAX_RECORD_CHARACTERS, UnreadableError, is_unicode
from gpt.data.token_file import CONVERT_HINT
from gpt.errors import UserError, first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_CHARACTERS = 2**20
LFS_STUB = b"version https://git-lfs."

_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
TAR_CODECS = {".tgz": ".gz", ".tbz": ".bz2", ".tbz2": ".bz2", ".txz": ".xz", ".tzst": ".zst"}
OPENERS |= {suffix: OPENERS[codec] for suffix, codec in TAR_CODECS.items()}
# How a compressed file starts, for those that have no suffix.
MAGIC_BYTES = {
    b"\x1f\x8b\x08": ".gz",
    **{b"BZh%d1AY&SY" % level: ".bz2" for level in range(1, 10)},
    b"\xfd7zXZ\0": ".xz",
    b"\x28\xb5\x2f\xfd": ".zst",
}
DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    tarfile.TarError,
    zipfile.BadZipFile,
)


def format_of(path: PurePath) -> str:
    """The suffix, without its dot, that tells what the file holds once it is decompressed."""
    suffix = path.suffix.lower()
    if suffix in TAR_CODECS:
        return "tar"
    if suffix in OPENERS:
        suffix = PurePath(path.stem).suffix.lower()
    return suffix.removeprefix(".")


@dataclass(frozen=True)
class File:
    path: PurePath
    open_raw: Callable[[], Any]
    is_pipe: bool = False

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        return cls(path, partial(path.open, "rb"), is_pipe=not path.is_file())

    def __str__(self) -> str:
        return str(self.path)

    @property
    def format(self) -> str:
        return format_of(self.path)

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """Open and decompress the file. A read error inside the block becomes UnreadableError."""
        try:
            with self.open_raw() as raw:
                head = raw.peek(len(LFS_STUB))
                if head.startswith(LFS_STUB):
                    problem = f"{self} is a Git LFS stub, and not the data"
                    raise UnreadableError(problem, "Run `git lfs pull` in its repository")
                suffixes = (
                    suffix for magic, suffix in MAGIC_BYTES.items() if head.startswith(magic)
                )
                opener = OPENERS.get(next(suffixes, self.path.suffix.lower()))
                yield opener(raw) if opener else raw
        except DAMAGE as error:
            raise self.damaged(error) from error

    def damaged(self, error: Exception) -> UnreadableError:
        return UnreadableError(f"Cannot read {self}: {first_line(error)}", "Fetch it again")

    def chunks(self, encoding: str) -> Iterator[str]:
        """The text in chunks, each of which ends at a line end if there is one near."""
        return self._decoded(
            encoding, lambda file: file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS)
        )

    def lines(self, encoding: str) -> Iterator[str]:
        for line in self._decoded(encoding, lambda file: file.readline(MAX_RECORD_CHARACTERS)):
            if len(line) >= MAX_RECORD_CHARACTERS - 1:
                raise self.too_long()
            yield line

    def too_long(self) -> UserError:
        return UserError(
            f"{self} has a record of over {MAX_RECORD_CHARACTERS:,} characters, which is the "
            "limit. Split it, or save it as a text file, which may have any size."
        )

    def _decoded(self, encoding: str, read: Callable[[IO[str]], str]) -> Iterator[str]:
        """What `read` returns until the file ends, with Unix line ends and no byte-order mark."""
        line = 1
        may_garble = not codecs.lookup(encoding).name.startswith("utf")
        # Bad bytes come through as lone surrogates, so that the message can give their line.
        with self.opened() as raw, io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
            try:
                for text in iter(partial(read, file), ""):
                    if may_garble and not text.isascii():
                        self._refuse_utf8(text, encoding)
                        may_garble = False
                    if "\0" in text or not is_unicode(text):
                        bad = next(i for i, c in enumerate(text) if c == "\0" or not is_unicode(c))
                        raise self._no_text(encoding, line + text.count("\n", 0, bad), "\0" in text)
                    yield text.removeprefix("\ufeff") if line == 1 else text
                    line += text.count("\n")
            except UnicodeError as error:
                raise self._no_text(encoding, line, is_binary=False) from error

    def _refuse_utf8(self, text: str, encoding: str) -> None:
        with suppress(UnicodeError):
            # With final=False, because a chunk may end inside a character.
            read = codecs.utf_8_decode(text.encode(encoding, "surrogateescape"), "strict", False)[0]
            if not read.isascii():
                raise UserError(
                    f"{self} is UTF-8, which --encoding {encoding} would garble. Drop that option, "
                    f"and convert only the other files, with `iconv -f {encoding} -t utf-8`."
                )

    def _no_text(self, encoding: str, line: int, is_binary: bool) -> UnreadableError:
        problem = f"{self}, line {line}: not {encoding.upper()} text"
        if is_binary:
            remedy = "Give a zip or Parquet file its suffix, or try --encoding utf-16"
            return UnreadableError(problem, f"{CONVERT_HINT} {remedy}")
        remedy = "Convert it, as with `iconv -f cp1252 -t utf-8`, or name all files' --encoding"
        return UnreadableError(problem, remedy)
