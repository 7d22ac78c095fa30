"""The checksum of every token in a file, which is read only when the file may have changed."""

import hashlib
import time
from contextlib import ExitStack, suppress

from gpt import files
from gpt.console import say, size
from gpt.data.token_file import TokenFile
from gpt.errors import UserError

# A file's times are coarse, so one that has only just changed could change again unseen.
SETTLING_SECONDS = 2
QUIET_BYTES = 2**30


def full_checksum(file: TokenFile) -> str:
    """Of the processes on a machine, one reads the file while the rest wait for its answer."""
    entry = (
        files.cache_folder() / "checksums" / hashlib.sha256(bytes(file.path.resolve())).hexdigest()
    )
    with ExitStack() as stack:
        with suppress(UserError):  # without a cache, every start reads the file
            stack.enter_context(files.lock(entry.with_suffix(".lock")))
        stat = file.path.stat()
        # Unlike the time of modification, that of the last change cannot be set back.
        state = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "
        with suppress(OSError, ValueError):
            if (known := entry.read_text()).startswith(state):
                return known.removeprefix(state)

        is_settled = time.time() - stat.st_ctime > SETTLING_SECONDS
        if stat.st_size > QUIET_BYTES:
            say(f"Reading the {size(stat.st_size)} of {file.path} once, for its checksum")
        checksum = file.checksum()
        if is_settled:
            with suppress(UserError):
                files.write_whole(entry, state + checksum)
        return checksum
