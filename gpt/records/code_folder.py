"""The copy of its code that a run folder keeps, as does each of its checkpoints."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpt import files

CODE_FOLDER = "code"
EARLIER_CODE_FOLDER = "earlier-code"
RECORD_FILE = "gptlab.json"
DIFF_FILE = "gptlab.diff"
PACKAGE_FILE = "gptlab.zip"


@dataclass(frozen=True)
class Snapshot:
    files: Mapping[str, bytes]
    """The user's files, gptlab's source, and the uncommitted changes to gptlab if there are any."""
    version: str
    commit: str | None

    def foreign_files(self, run: Path) -> list[Path]:
        """The files that `write` would replace, and that gptlab did not write or were edited."""
        folder = run / CODE_FOLDER
        if os.path.lexists(folder) and not folder.is_dir():
            return [folder]
        changed = {name for name, new in self.files.items() if not _holds(folder / name, new)}
        if "gptlab" not in files.peek_json(folder / RECORD_FILE):
            changed.add(RECORD_FILE)
        paths = (folder / name for name in sorted(changed - our_files(run)))
        return [path for path in paths if os.path.lexists(path)]

    def write(self, run: Path) -> None:
        """A file that was there already is the user's original, and is never counted as ours."""
        folder = run / CODE_FOLDER
        ours = our_files(run)
        new = {n: c for n, c in self.files.items() if n in ours or not (folder / n).exists()}
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in new.items()}
        record = {"gptlab": self.version, "commit": self.commit, "sha256": checksums}
        for name in ours - new.keys():
            (folder / name).unlink()
        new[RECORD_FILE] = json.dumps(record, indent=2).encode()
        for name, content in new.items():
            with files.writing(folder / name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if not content or not _holds(folder / name, content):
                files.write_whole(folder / name, content)


def _holds(path: Path, content: bytes) -> bool:
    return files.head(path, len(content) + 1) == content


def keep_earlier_code(checkpoint: Path, run: Path, step: int, diff: str) -> None:
    """Copy the code that trained a run up to `step`, before the run carries on with other code."""
    target = run / EARLIER_CODE_FOLDER / f"step-{step:08}"
    if (checkpoint / CODE_FOLDER).is_dir() and not target.exists():
        with files.new_folder(target) as partial:
            shutil.copytree(checkpoint / CODE_FOLDER, partial, dirs_exist_ok=True)
            (partial / "change.diff").write_text(diff + "\n", "utf-8")


def our_files(run: Path) -> set[str]:
    """The files in a run's code folder that still have the checksum that gptlab recorded."""
    folder = run / CODE_FOLDER
    recorded = files.peek_json(folder / RECORD_FILE).get("sha256")
    if not isinstance(recorded, dict):
        return set()
    ours = set()
    for name, checksum in recorded.items():
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        if is_inside and (folder / name).is_file() and files.checksum(folder / name) == checksum:
            ours.add(name)
    return ours


def holds_only_ours(run: Path) -> bool:
    folder = run / CODE_FOLDER
    present = {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}
    return present <= {*our_files(run), RECORD_FILE}
