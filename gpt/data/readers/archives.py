"""The files inside a tar or a zip archive. Nothing is unpacked to disk."""

import stat
import tarfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath
from typing import IO, NamedTuple

from gpt.data.readers.file import File

ARCHIVES = ("tar", "zip")


class Member(NamedTuple):
    name: PurePath
    size: int
    file: File
    """It can be read only until the next member is asked for."""


def members(archive: File) -> Iterator[Member]:
    """A zip's in order of name, and a tar's in its own order, as it can only be read through."""

    def inside(name: str) -> PurePath:
        return PurePath(name.lstrip("/"))

    with archive.opened() as stream:
        if archive.format == "zip":
            with zipfile.ZipFile(stream) as zipped:
                for entry in sorted(zipped.infolist(), key=lambda entry: inside(entry.filename)):
                    if not entry.is_dir() and not stat.S_ISLNK(entry.external_attr >> 16):
                        name, read = inside(entry.filename), partial(_unzip, zipped, entry)
                        yield Member(name, entry.file_size, File(archive.path / name, read))
            return
        with tarfile.open(fileobj=stream, mode="r:") as tar:
            while info := tar.next():
                if info.isfile():
                    name, extract = inside(info.name), partial(tar.extractfile, info)
                    yield Member(name, info.size, File(archive.path / name, extract))
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            # tarfile takes a file that was cut off between two members for a whole one.
            if not stream.read(1):
                raise EOFError("the archive is cut short")


def _unzip(zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return zipped.open(entry)
    except RuntimeError as error:  # a password, or a codec that Python lacks
        raise zipfile.BadZipFile(
            "it is encrypted, or packed in a way that only unzip reads"
        ) from error
