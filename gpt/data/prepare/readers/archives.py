"""The files inside a tar or a zip archive. Nothing is unpacked to disk."""

import itertools
import re
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import IO, Any, NamedTuple

from gpt.data.prepare.documents import UnreadableError
from gpt.data.prepare.readers.file import File

ARCHIVES = ("tar", "zip")
TAR_MAGIC = re.compile(rb".{257}ustar(\0|  \0)", re.DOTALL)


class Member(NamedTuple):
    name: PurePath
    size: int
    file: File
    """It can be read only until the next member is asked for."""
    part: int = 0
    """Which tar it is in, where several were joined into one file."""


def is_archive(file: File) -> bool:
    """A tar is also recognised by its first bytes, because it may have any name."""
    if file.format not in ARCHIVES and not file.is_pipe:
        with suppress(UnreadableError), file.opened() as stream:  # its reader reports any damage
            return bool(TAR_MAGIC.match(stream.read(tarfile.BLOCKSIZE)))
    return file.format in ARCHIVES


def members(archive: File) -> Iterator[Member]:
    """A zip's files in order of name. A tar's come in its own order, because it is streamed."""
    with archive.opened() as stream:
        read = _zip_members if archive.format == "zip" else _tar_members
        yield from read(stream, archive.path)


def _inside(name: str) -> PurePath:
    return PurePath(name.lstrip("/"))


def _zip_members(stream: IO[bytes], path: PurePath) -> Iterator[Member]:
    with zipfile.ZipFile(stream) as zipped:
        for entry in sorted(zipped.infolist(), key=lambda entry: _inside(entry.filename)):
            if not entry.is_dir() and not stat.S_ISLNK(entry.external_attr >> 16):
                name = _inside(entry.filename)
                file = File(path / name, partial(_unzip, zipped, entry))
                yield Member(name, entry.file_size, file)


def _tar_members(stream: Any, path: PurePath) -> Iterator[Member]:
    """tarfile's own `ignore_zeros` would read joined tars too, but skips damage without a word."""
    for part in itertools.count():
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            if part and not tar.members:  # type: ignore[attr-defined]
                raise tarfile.ReadError("the header of one of its files is damaged")
            for info in iter(tar.next, None):
                if info.isfile():
                    name = _inside(info.name)
                    file = File(path / name, partial(tar.extractfile, info))
                    yield Member(name, info.size, file, part)
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
        # tarfile takes a file that was cut off between two members for a whole one.
        if not stream.peek(1):
            raise EOFError("the archive is cut short")
        while stream.peek(1).startswith(b"\0"):  # the padding at a tar's end
            ahead = stream.peek(1)
            stream.read(len(ahead) - len(ahead.lstrip(b"\0")))
        if not stream.peek(1):
            return


def _unzip(zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return zipped.open(entry)
    except RuntimeError as error:  # a password, or a codec that Python lacks
        raise zipfile.BadZipFile(
            "it is encrypted, or packed in a way that only unzip reads"
        ) from error
