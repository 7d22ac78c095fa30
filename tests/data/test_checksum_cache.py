"""A token file is read once for its checksum, and again after any edit."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.runs import train, write_dataset

from gpt.data import checksums
from gpt.data.checksums import full_checksum
from gpt.data.token_file import TokenFile

TOKENS = (np.arange(5000) % 251).astype(np.uint16)


@pytest.fixture
def reads(monkeypatch):
    """The paths of the files that are read whole."""
    paths, checksum = [], TokenFile.checksum
    monkeypatch.setattr(TokenFile, "checksum", lambda f: paths.append(f.path) or checksum(f))
    return paths


def edit_and_set_the_time_back(path, offset):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\0\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_any_edit_is_noticed_and_an_unchanged_file_is_read_once(reads):
    settings = write_dataset("large", np.resize(TOKENS, 2 * 10**7), TOKENS)
    path = Path("datasets/large/train.safetensors")
    for step in (1, 2):
        train("run", "--stop-after", step, **settings).ok()
    assert reads.count(path) == 1

    fingerprint = TokenFile.open(path).fingerprint()
    edit_and_set_the_time_back(path, 2 * 25_000)  # between two of the blocks that are sampled
    assert TokenFile.open(path).fingerprint() == fingerprint
    train("run", **settings).refused("train.safetensors has changed")


def test_a_file_that_was_only_just_written_is_read_by_one_rank(reads):
    save_file({"tokens": TOKENS}, "tokens.safetensors")
    file = TokenFile.open(Path("tokens.safetensors"))
    with ThreadPoolExecutor(8) as ranks:
        (first,) = set(ranks.map(full_checksum, 8 * [file]))
    assert reads == [file.path]
    edit_and_set_the_time_back(file.path, 5000)
    assert full_checksum(file) != first


@pytest.mark.parametrize(("ctime_ns", "wait"), [(5 * 10**9, 2), (5 * 10**9 + 1, 0.03)])
def test_a_file_system_with_whole_seconds_gets_longer_to_settle(ctime_ns, wait, monkeypatch):
    waits = []
    monkeypatch.setattr(checksums, "time", SimpleNamespace(sleep=waits.append))
    checksums.settled_stat(SimpleNamespace(stat=lambda: SimpleNamespace(st_ctime_ns=ctime_ns)))
    assert waits == [wait]
