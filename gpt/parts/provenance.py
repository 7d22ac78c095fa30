"""Which gptlab this is."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import gpt
from gpt import files

ROOT = Path(gpt.__file__).parents[1]
# The files that have a say in what a run computes, as they were when they were imported.
PATTERNS = ("model/*.py", "training/optim/*.py", "training/plan.py", "training/loop/step.py")
CHECKSUMS = {
    str(path.relative_to(ROOT)): files.checksum(path)[:12]
    for pattern in PATTERNS
    for path in sorted((ROOT / "gpt").glob(pattern))
}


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
