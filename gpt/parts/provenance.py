"""The source and the git commit of the gptlab that is running, which every run records."""

import functools
import io
import subprocess
import zipfile
import zlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NamedTuple

import gpt

ROOT = Path(gpt.__file__).parents[1]


def _python_files(folder: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _python_files(entry, f"{prefix}/{entry.name}")
        elif entry.name.endswith(".py") and entry.is_file():
            yield f"{prefix}/{entry.name}", entry.read_bytes()


# Read now, because the files may be edited while this process goes on running what it imported.
PACKAGE = dict(sorted(_python_files(resources.files(gpt), "gpt")))


@functools.cache
def zipped_package() -> bytes:
    """Python can import gptlab from this, so a run that keeps it can always use its own code."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, source in PACKAGE.items():
            archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def unzipped_package(path: Path) -> dict[str, bytes] | None:
    """None if the file is missing or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile, zlib.error):
        return None


class Checkout(NamedTuple):
    commit: str | None = None
    diff: bytes = b""


def checkout() -> Checkout:
    """The commit, and how the package differs from it. Nothing for an installed package."""

    def git(*arguments: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", str(ROOT), *arguments]
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL).stdout

    try:
        commit = git("rev-parse", "--verify", "HEAD").strip() if (ROOT / ".git").exists() else b""
    except FileNotFoundError:  # git is not installed
        commit = b""
    if not commit:
        return Checkout()
    diff = ("diff", "--no-color", "--no-ext-diff")
    new = git("ls-files", "-z", "--others", "--exclude-standard", "gpt/*.py").decode().split("\0")
    changes = [git(*diff, "--no-index", "/dev/null", file) for file in new if file]
    return Checkout(commit.decode(), b"".join([git(*diff, "HEAD", "--", "gpt"), *changes]))
