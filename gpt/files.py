"""Files and folders that appear whole or not at all, and locks that die with their process."""

import fcntl
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from gpt.console import size
from gpt.errors import UserError

# Scratch files are the only ones that we know by their names, so those have ours in them.
SCRATCH = ".gptlab-"


def scratch(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}{SCRATCH}{purpose}")


def scratch_for_folder(path: Path, purpose: str) -> Path:
    """Inside a folder that exists, which may be a mount point, and else beside its place."""
    return path / f"{SCRATCH}{purpose}" if path.is_dir() else scratch(path, purpose)


def write_whole(path: Path, content: str | bytes) -> None:
    partial = scratch(path, "partial")
    with writing(path):
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, old: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a hidden folder, whose files appear in `path` once the block has filled it.

    A folder that exists stays itself, and loses the files named in `old` only when the new ones
    are safe. The first of `old` is their record: it goes last, and its successor comes first.
    """
    partial = scratch_for_folder(path, "partial")
    with writing(path):
        remove(partial)
        partial.mkdir(parents=True)
        try:
            yield partial
            if partial.parent == path:
                _swap_files(partial, path, old)
            else:
                publish(partial, path)
        finally:
            remove(partial)


def _swap_files(partial: Path, path: Path, old: Sequence[str]) -> None:
    new = sorted(partial.iterdir(), key=lambda file: file.name not in old[:1])
    for file in new:
        sync(file)
    for name in reversed(old):  # all of them first, so that a kill leaves no mixture
        (path / name).unlink(missing_ok=True)
    for file in new:
        file.replace(path / file.name)
    sync(path)


def publish(finished: Path, path: Path) -> None:
    """Rename a file or a folder into place, with its contents safely on disk first."""
    for item in [*finished.rglob("*"), finished]:
        sync(item)
    finished.replace(path)
    sync(path.parent)


def set_aside(path: Path, label: str) -> Path:
    """Get something out of the way that may be the only copy."""
    names = (path.with_name(f"{label}-{n}-{path.name}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def refuse_foreign(paths: Iterable[Path], remedy: str) -> None:
    """`paths` are those that a command would replace, and that no record shows to be ours."""
    if path := min(paths, default=None):
        raise UserError(
            f"{path} would be overwritten, but is not this command's own output, or has been "
            f"edited since. Move it away, or {remedy}."
        )


def check_only_ours(out: Path, ours: Iterable[str], names: Iterable[str]) -> None:
    """For a folder that holds one thing, such as a dataset, whose files may have `names`."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a folder.")
    present = {path.name for path in out.glob("[!.]*")} - {"lost+found", *ours}
    refuse_foreign((out / name for name in present & {*names}), "give --out a new folder")
    if present:
        raise UserError(
            f"{out} holds other files, such as {min(present)}. Give --out a new folder."
        )


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def head(path: Path, count: int = 2**16) -> bytes:
    """The first bytes of a plain file, and nothing for anything else."""
    if path.is_file():
        with suppress(FileNotFoundError), path.open("rb") as file:  # a live run may prune it
            return file.read(count)
    return b""


def parse_json(content: str | bytes) -> dict[str, Any]:
    """Raises ValueError for anything but an object."""
    try:
        values = json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(values, dict):
        raise ValueError("it holds no JSON object")
    return values


def peek_json(path: Path) -> dict[str, Any]:
    """What a record says, or nothing if it is missing or is no record."""
    with suppress(ValueError):
        return parse_json(head(path, 2**26))
    return {}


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


def check_name(path: Path) -> None:
    """A folder's name goes into reports and to libraries that take only text."""
    if any("\ud800" <= character <= "\udfff" for character in f"{path}{path.resolve().name}"):
        raise UserError(f"The name of {path} is not UTF-8. Rename it, or choose another.")


def check_can_make(folder: Path) -> None:
    home = next(path for path in [folder.absolute(), *folder.absolute().parents] if path.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise UserError(f"{home} is no folder that you can write in. Choose another than {folder}.")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gptlab")  # noqa: PTH111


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


def lock(path: Path, *, if_taken: str | None = None) -> IO[bytes]:
    """Hold `path` until the result is closed or the process dies.

    While another process holds it, wait, or refuse with the message `if_taken`.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)  # a failed write then fails once, and not on closing
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if if_taken else 0))
        except BlockingIOError:
            file.close()
            raise UserError(if_taken) from None
    return file


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
