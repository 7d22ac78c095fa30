"""The copy of its code that a run folder keeps, as does each of its checkpoints."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpt import files

CODE_FOLDER, EARLIER_CODE_FOLDER = "code", "earlier-code"
RECORD_FILE, DIFF_FILE, PACKAGE_FILE = "gptlab.json", "gptlab.diff", "gptlab.zip"


@dataclass(frozen=True)
class Snapshot:
    files: Mapping[str, bytes]
    """The user's, gptlab's source, and the diff of a checkout of gptlab that has one."""
    version: str
    commit: str | None

    def foreign_files(self, run: Path) -> list[Path]:
        """Those that writing it would cover, and that are not as we left them."""
        folder, ours = run / CODE_FOLDER, our_files(run)
        if os.path.lexists(folder) and not folder.is_dir():
            return [folder]
        changed = [
            name for name, new in self.files.items() if files.head(folder / name, 2**30) != new
        ]
        changed += [] if "gptlab" in files.peek_json(folder / RECORD_FILE) else [RECORD_FILE]
        return [folder / n for n in changed if n not in ours and os.path.lexists(folder / n)]

    def write(self, run: Path) -> None:
        """A file that was there already is the user's original, and is never counted as ours."""
        folder, ours = run / CODE_FOLDER, our_files(run)
        new = {n: c for n, c in self.files.items() if n in ours or not (folder / n).exists()}
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in new.items()}
        record = {"gptlab": self.version, "commit": self.commit, "sha256": checksums}
        for name in ours - new.keys():
            (folder / name).unlink()
        for name, content in (new | {RECORD_FILE: json.dumps(record, indent=2).encode()}).items():
            with files.writing(folder / name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if files.head(folder / name, len(content) + 1) != content or not content:
                files.write_whole(folder / name, content)


def keep_earlier_code(checkpoint: Path, run: Path, step: int, diff: str) -> None:
    """Copy the code that trained a run up to `step`, before the run carries on with other code."""
    target = run / EARLIER_CODE_FOLDER / f"step-{step:08}"
    if (checkpoint / CODE_FOLDER).is_dir() and not target.exists():
        with files.new_folder(target) as partial:
            shutil.copytree(checkpoint / CODE_FOLDER, partial, dirs_exist_ok=True)
            (partial / "change.diff").write_text(diff + "\n", "utf-8")


def our_files(run: Path) -> set[str]:
    """Those in a code folder that its record vouches for."""
    folder = run / CODE_FOLDER
    recorded = files.peek_json(folder / RECORD_FILE).get("sha256")
    if not isinstance(recorded, dict):
        return set()
    named = (
        name for name in recorded if not Path(name).is_absolute() and ".." not in Path(name).parts
    )
    return {
        n for n in named if (folder / n).is_file() and files.checksum(folder / n) == recorded[n]
    }


def holds_only_ours(run: Path) -> bool:
    folder = run / CODE_FOLDER
    present = {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}
    return present <= {*our_files(run), RECORD_FILE}
