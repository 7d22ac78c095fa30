"""A cache of token files' checksums, so that a file is read again only if it may have changed."""

import hashlib
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from gpt import files
from gpt.console import say, size
from gpt.data.token_file import TokenFile
from gpt.errors import UserError

# Timestamps have a limited resolution, so a second edit right after a first may not change them.
SETTLING_SECONDS = 0.03
COARSE_SETTLING_SECONDS = 2.0  # on a file system that keeps whole seconds
QUIET_BYTES = 2**30  # a smaller file is read without a message


def full_checksum(file: TokenFile) -> str:
    """Of the processes on a machine, one reads the file while the rest wait for its answer."""
    with ExitStack() as stack:
        with suppress(UserError):  # without a cache, every start reads the file
            stack.enter_context(files.lock(_entry(file.path).with_suffix(".lock")))
        known = _recall(file.path, file.path.stat())
        if known:
            return known

        stat = settled_stat(file.path)
        if stat.st_size > QUIET_BYTES:
            say(f"Reading the {size(stat.st_size)} of {file.path} once, for its checksum")
        checksum = file.checksum()
        remember(file.path, stat, checksum)
        return checksum


def settled_stat(path: Path) -> os.stat_result:
    """Stat the file, and then wait until any further edit is sure to change its timestamps."""
    stat = path.stat()
    has_fractions = stat.st_ctime_ns % 10**9 != 0
    time.sleep(SETTLING_SECONDS if has_fractions else COARSE_SETTLING_SECONDS)
    return stat


def remember(path: Path, stat: os.stat_result, checksum: str) -> None:
    """Cache `checksum` for as long as the file stays as `settled_stat` found it."""
    with suppress(UserError, OSError):
        _entry(path).parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(_entry(path), _state(stat) + checksum)


def publish_with_checksum(finished: Path, path: Path) -> None:
    """Rename a file into place, and keep its cached checksum although that changes its ctime."""
    files.sync(finished)  # the slow part, during which an edit must still be seen
    before = finished.stat()
    checksum = _recall(finished, before)
    files.publish(finished, path)
    after = path.stat()
    if checksum and after.st_mtime_ns == before.st_mtime_ns:
        remember(path, after, checksum)
    with suppress(OSError):
        _entry(finished).unlink()


def _recall(path: Path, stat: os.stat_result) -> str | None:
    with suppress(OSError, ValueError):
        known = _entry(path).read_text()
        if known.startswith(_state(stat)):
            return known.removeprefix(_state(stat))
    return None


def _entry(path: Path) -> Path:
    return files.cache_folder() / "checksums" / hashlib.sha256(bytes(path.resolve())).hexdigest()


def _state(stat: os.stat_result) -> str:
    # A program can set mtime back, but not ctime.
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "
