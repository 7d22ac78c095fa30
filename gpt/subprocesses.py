"""Keep a user's `gpt.py` or `random.py` from replacing that module in a child process."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gpt

# The same as `python -P`, but torchrun and multiprocessing pass it on to their own children.
SAFE_PATH = "PYTHONSAFEPATH"


@contextmanager
def safe_path() -> Iterator[None]:
    """A Python process that is started in this block does not import from the current folder."""
    if os.environ.get(SAFE_PATH):
        yield
        return
    os.environ[SAFE_PATH] = "1"
    try:
        yield
    finally:
        del os.environ[SAFE_PATH]


def environment_for_gptlab() -> dict[str, str]:
    """An environment in which `python -m gpt` runs this copy of gptlab, from any folder."""
    path = os.environ.get("PYTHONPATH", "")
    if not _is_found(path):  # as when it runs from a checkout that is not installed
        checkout = str(Path(gpt.__file__).parents[1])
        path = checkout + os.pathsep + path if path else checkout
    return os.environ | {SAFE_PATH: "1", "PYTHONPATH": path}


@functools.cache
def _is_found(python_path: str) -> bool:
    script = "from importlib.util import find_spec; print(find_spec('gpt').origin)"
    found = subprocess.run(
        [sys.executable, "-P", "-c", script],
        env=os.environ | {"PYTHONPATH": python_path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    return os.fsdecode(found.stdout).strip() == gpt.__file__
