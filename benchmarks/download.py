"""A download's rate, on one stream and on the default number, from a throttled loopback server."""

import importlib
import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import redirect_stderr
from io import BufferedIOBase, StringIO
from multiprocessing import get_context
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.hub import Repo, describe, serve_hub

from gpt.data.checksums import full_checksum
from gpt.data.dataset import fetch
from gpt.data.dataset_folder import TRAIN_FILE, VALIDATION_FILE
from gpt.data.download import transfer
from gpt.data.token_file import TokenFile, token_writer

FILE_BYTES = 2**29
STREAM_BYTES_PER_SECOND = 50e6  # 19.3 GiB in seven minutes
WRITE_BYTES = 2**20
REPO = "me/tokens"


class Throttled:
    """A connection that sends no faster than one stream may."""

    def __init__(self, connection: BufferedIOBase) -> None:
        self.connection = connection

    def write(self, data: bytes) -> None:
        started = time.perf_counter()
        for start in range(0, len(data), WRITE_BYTES):
            due = started + start / STREAM_BYTES_PER_SECOND
            time.sleep(max(0, due - time.perf_counter()))
            self.connection.write(data[start : start + WRITE_BYTES])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connection, name)


def throttle(request: Any) -> None:
    request.wfile = Throttled(request.wfile)


def token_file(path: Path, size: int) -> bytes:
    with token_writer(path) as file:
        file.write(os.urandom(size))
    return path.read_bytes()


def keep_busy() -> None:
    """Python code that never waits, as in torch.compile's tracing."""
    while True:
        pass


def measure(streams: int, is_busy: bool, datasets: Path) -> None:
    """Until training could start: the files are verified and synced, and have their checksums."""
    transfer.STREAMS = streams
    importlib.import_module("huggingface_hub.hf_api")  # a fixed cost, which is no part of the rate
    if is_busy:
        threading.Thread(target=keep_busy, daemon=True).start()
    started = time.perf_counter()
    with redirect_stderr(StringIO()):
        folder = fetch(REPO, datasets)
    full_checksum(TokenFile.open(folder / TRAIN_FILE, 2**16))
    seconds = time.perf_counter() - started
    case = f"STREAMS = {streams}" + (", beside a busy thread" if is_busy else "")
    print(f"{case}: {seconds:.1f} s, {FILE_BYTES / seconds / 1e6:.0f} MB/s")


def main(folder: Path) -> None:
    sizes = {TRAIN_FILE: FILE_BYTES - 128, VALIDATION_FILE: 2**16}  # 128 for the header
    repo = Repo({name: token_file(folder / name, size) for name, size in sizes.items()})
    for name in sizes:
        describe(name, repo)  # the server hashes it now, and not while the clock runs
    with serve_hub(folder / "home") as hub:
        hub.repos[REPO], hub.intercept = repo, throttle
        os.environ.update(hub.env, XDG_CACHE_HOME=str(folder / "cache"))
        for case in [(1, False), (transfer.STREAMS, False), (transfer.STREAMS, True)]:
            # In a process of its own, so that it shares no interpreter with the server.
            client = get_context("spawn").Process(target=measure, args=(*case, folder / "datasets"))
            client.start()
            client.join()
            shutil.rmtree(folder / "datasets")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
