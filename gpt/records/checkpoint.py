"""A checkpoint's folder as a record: its manifest, whether it is whole, and which ones to keep."""

import errno
import hashlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from gpt import files
from gpt.console import say
from gpt.errors import first_line
from gpt.records.report import Experiment
from gpt.records.run_folder import RunFolder, read_record

FORMAT_VERSION = 2
MANIFEST_FILE = "checkpoint.json"
WEIGHTS_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
METRICS_FILE = "metrics.jsonl"
FILES = (WEIGHTS_FILE, OPTIMIZER_FILE, METRICS_FILE)


class Manifest(Experiment):
    format: int = FORMAT_VERSION
    run_id: str
    step: int
    val_loss: float | None
    sha256: dict[str, str] = Field(default_factory=dict)


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with the checksums of the files beside it."""
    sealed = manifest.model_copy(update={"sha256": {n: _checksum(folder / n) for n in FILES}})
    (folder / MANIFEST_FILE).write_text(sealed.model_dump_json(indent=2) + "\n", "utf-8")


def read_manifest(folder: Path) -> Manifest:
    return read_record(folder / MANIFEST_FILE, Manifest, FORMAT_VERSION)


def damage(folder: Path, names: tuple[str, ...] = FILES) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        manifest = read_manifest(folder)
        wrong = [name for name in names if _checksum(folder / name) != manifest.sha256.get(name)]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except ValueError as error:
        return f"{MANIFEST_FILE} cannot be read: {first_line(error)}"
    return f"{wrong[0]} does not match its checksum" if wrong else None


def newest_whole(run: RunFolder) -> Manifest | None:
    """The checkpoint to resume from. Damaged ones that are newer are set aside, not deleted."""
    for leftover in run.checkpoints_folder.glob(".step-*"):
        files.remove(leftover)
    for folder in run.checkpoints():
        problem = damage(folder)
        if problem is None and run.checkpoint((manifest := read_manifest(folder)).step) == folder:
            return manifest
        names = (folder.with_name(f"damaged-{n}-{folder.name}") for n in itertools.count(1))
        aside = folder.rename(next(name for name in names if not name.exists()))
        say(
            f"{folder} is damaged: {problem or 'it holds another step'}. Set aside as {aside.name}."
        )
    return None


def newest_manifest(run: RunFolder) -> Manifest | None:
    """A look that checks and changes nothing."""
    return next((manifest for _, manifest in _manifests(run)), None)


def update_links(run: RunFolder) -> None:
    for name, target in (("latest", next(iter(run.checkpoints()), None)), ("best", best(run))):
        link, fresh = run.checkpoints_folder / name, run.checkpoints_folder / f".{name}"
        if not (target and link.is_symlink()):  # a copy that followed the link left a folder
            files.remove(link)
        if target:
            files.remove(fresh)
            try:
                fresh.symlink_to(target.name)
                fresh.replace(link)
            except OSError as error:  # some mounted drives have no links, and nothing needs them
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise


def best(run: RunFolder) -> Path | None:
    scored = [(m.val_loss, folder) for folder, m in _manifests(run) if m.val_loss is not None]
    return min(scored)[1] if scored else None


def prune(run: RunFolder, keep: int, keep_best: bool, good_until: int) -> None:
    """Later checkpoints may yet turn out to have diverged, so the last good one stays too."""
    good = next((folder for folder, m in _manifests(run) if m.step <= good_until), None)
    spared = {good, best(run) if keep_best else None}
    _delete(run, [folder for folder in run.checkpoints()[keep:] if folder not in spared])


def discard_from(run: RunFolder, step: int) -> None:
    """Delete what was saved once a run had begun to diverge, so that `latest` is a good one."""
    _delete(run, [folder for folder, manifest in _manifests(run) if manifest.step >= step])


def _delete(run: RunFolder, folders: list[Path]) -> None:
    # Hidden first, so that a kill cannot leave half a checkpoint under its own name.
    hidden = [folder.rename(folder.with_name(f".{folder.name}.deleted")) for folder in folders]
    update_links(run)
    for folder in hidden:
        files.remove(folder)


def _manifests(run: RunFolder) -> Iterator[tuple[Path, Manifest]]:
    for folder in run.checkpoints():
        try:
            yield folder, read_manifest(folder)
        except (ValueError, FileNotFoundError):
            continue  # reported if it is ever needed


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
