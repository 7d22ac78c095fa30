"""Files and folders that appear whole or not at all, and locks that die with their process."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from gpt.console import size
from gpt.errors import UserError


def write_whole(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a hidden folder that becomes `path` once the block has filled it."""
    partial, old = (path.with_name(f".{path.name}.{end}") for end in ("partial", "replaced"))
    with writing(path):
        remove(partial)
        partial.mkdir(parents=True)
        try:
            yield partial
            if replace and path.exists():  # it is deleted only once its successor is in place
                remove(old)
                path.rename(old)
            publish(partial, path)
            remove(old)
        finally:
            remove(partial)


def publish(finished: Path, path: Path) -> None:
    """Rename a file or a folder into place, with its contents safely on disk first."""
    for item in [*finished.rglob("*"), finished]:
        sync(item)
    finished.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def free_space(path: Path) -> int:
    """Free bytes on the disk that holds, or would hold, `path`."""
    path = path.absolute()
    return shutil.disk_usage(next(p for p in [path, *path.parents] if p.exists())).free


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message that names the file and the state of its disk."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Its disk has "
            f"{size(free_space(path))} free. Make room or fix the permissions, then run the same "
            "command again; what was saved earlier is intact."
        ) from error


def lock(path: Path, *, if_taken: str | None = None) -> IO[str]:
    """Hold `path` until the result is closed or the process dies.

    While another process holds it, wait, or refuse with the message `if_taken`.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if if_taken else 0))
        except BlockingIOError:
            file.close()
            raise UserError(if_taken) from None
    return file
