"""The copy of its code that a run folder keeps, as does each of its checkpoints."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpt import files

CODE_FOLDER, RECORD_FILE, DIFF_FILE = "code", "gptlab.json", "gptlab.diff"


@dataclass(frozen=True)
class Snapshot:
    files: Mapping[str, bytes]
    """The user's, and the diff of a checkout of gptlab that has one."""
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
