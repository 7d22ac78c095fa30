"""Write files and folders atomically, refuse to overwrite the user's own, and take locks."""

import fcntl
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from gpt.console import size
from gpt.errors import UserError

# Temporary files have this in their names, so that we can safely delete those that a crash leaves.
SCRATCH = ".gptlab-"


def scratch(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}{SCRATCH}{purpose}")


def scratch_for_folder(path: Path, purpose: str) -> Path:
    """Inside the folder if it exists, because it may be a mount point. Otherwise next to it."""
    return path / f"{SCRATCH}{purpose}" if path.is_dir() else scratch(path, purpose)


def write_whole(path: Path, content: str | bytes) -> None:
    """After a crash, the file has either its old content or all of the new."""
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

    If `path` exists, the folder itself is kept, and the files named in `old` are deleted once the
    new ones are on disk. `old[0]` is the record that shows the others to be ours, so it is deleted
    last and written first.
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
    for name in reversed(old):  # delete them all first, so that a kill cannot mix old and new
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
    """Rename something to `LABEL-N-NAME` instead of deleting it, as it may be the only copy."""
    names = (path.with_name(f"{label}-{n}-{path.name}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def refuse_foreign(paths: Iterable[Path], remedy: str) -> None:
    """Refuse if there are any `paths`: files that a command would replace, but did not write."""
    path = min(paths, default=None)
    if path:
        raise UserError(
            f"{path} would be overwritten, but is not this command's own output, or has been "
            f"edited since. Move it away, or {remedy}."
        )


def check_only_ours(out: Path, ours: Iterable[str], names: Iterable[str]) -> None:
    """Refuse an --out folder that has any files but `ours`. The command will write `names`."""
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
    """The JSON object in a file, or an empty one if the file is missing or damaged."""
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


def is_utf8(text: str) -> bool:
    """Python turns the invalid bytes of an argument or a file name into lone surrogates."""
    return not re.search(r"[\ud800-\udfff]", text)


def check_name(path: Path) -> None:
    """A folder's name goes into reports and to libraries that take only valid text."""
    if not is_utf8(f"{path}{path.resolve().name}"):
        raise UserError(f"The name of {path} is not UTF-8. Rename it, or choose another.")


def check_can_make(folder: Path) -> None:
    parent = _nearest_existing(folder)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(
            f"Cannot create {folder}, as {parent} is no folder that you can write in. "
            "Choose another place."
        )


def _nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(candidate for candidate in [path, *path.parents] if candidate.exists())


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gptlab")  # noqa: PTH111


def free_space(path: Path) -> int:
    """Free bytes on the disk that holds, or would hold, `path`."""
    return shutil.disk_usage(_nearest_existing(path)).free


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
    """Lock `path` until the returned file is closed or the process dies.

    While another process holds it, wait, or refuse with the message `if_taken`.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)  # or a failed write would fail again on closing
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
