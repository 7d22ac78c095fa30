"""Checkpoint folders: their manifests, checking them for damage, and deleting old ones."""

import errno
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from gpt import files
from gpt.config import TrainConfig
from gpt.console import say
from gpt.errors import first_line
from gpt.records.code_folder import CODE_FOLDER, holds_only_ours
from gpt.records.older_formats import read_record
from gpt.records.run_folder import (
    LINKS,
    MANIFEST_FILE,
    METRICS_FILE,
    OPTIMIZER_FILE,
    WEIGHTS_FILE,
    RunFolder,
)
from gpt.records.run_record import RunRecord

FORMAT_VERSION = 4
FILES = (WEIGHTS_FILE, OPTIMIZER_FILE, METRICS_FILE)


class Manifest(RunRecord):
    """The contents of checkpoint.json."""

    format: int = FORMAT_VERSION
    run_id: str
    step: int
    val_loss: float | None
    sha256: dict[str, str] = Field(default_factory=dict)

    @property
    def total_tokens(self) -> int:
        per_step = self.config.train.batch_size * self.config.model.context_length
        return self.tokens_before + self.step * per_step


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with the checksums of the files beside it."""
    checksums = {name: files.checksum(folder / name) for name in FILES}
    sealed = manifest.model_copy(update={"sha256": checksums})
    (folder / MANIFEST_FILE).write_text(sealed.model_dump_json(indent=2) + "\n", "utf-8")


def read_manifest(folder: Path) -> Manifest:
    return read_record(folder / MANIFEST_FILE, Manifest, FORMAT_VERSION)


def manifests(run: RunFolder) -> Iterator[tuple[Path, Manifest]]:
    """Each checkpoint with a readable manifest, newest first."""
    for folder in run.checkpoints():
        try:
            yield folder, read_manifest(folder)
        except (ValueError, FileNotFoundError):
            continue  # the damage is reported if the checkpoint is ever needed


def newest_manifest(run: RunFolder) -> Manifest | None:
    """Unlike `newest_whole`, this verifies no checksums and changes nothing on disk."""
    return next((manifest for _, manifest in manifests(run)), None)


def damage(folder: Path, names: tuple[str, ...] = FILES) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        manifest = read_manifest(folder)
        wrong = [
            name for name in names if files.checksum(folder / name) != manifest.sha256.get(name)
        ]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except ValueError as error:
        return f"{MANIFEST_FILE} cannot be read: {first_line(error)}"
    return f"{wrong[0]} does not match its checksum" if wrong else None


def newest_whole(run: RunFolder) -> Manifest | None:
    """The checkpoint to resume from. Damaged ones that are newer are set aside, not deleted."""
    for leftover in run.checkpoints_folder.glob(f".*{files.SCRATCH}*"):
        files.remove(leftover)
    for copy in run.copied_links():
        _adopt(run, copy)
    for folder in run.checkpoints():
        if _verify_or_set_aside(run, folder):
            return read_manifest(folder)
    return None


def _verify_or_set_aside(run: RunFolder, folder: Path) -> bool:
    problem = damage(folder)
    if not problem and folder.name not in (*LINKS, run.checkpoint(read_manifest(folder).step).name):
        problem = "it holds another step than its name says"
    if problem:
        aside = files.set_aside(folder, "damaged")
        say(f"{folder} is damaged: {problem}. Set aside as {aside.name}.")
    return not problem


def _adopt(run: RunFolder, copy: Path) -> None:
    """Rename a `latest` or `best` that is a real folder to its step's name, if that is free."""
    if not _verify_or_set_aside(run, copy):
        return
    manifest = read_manifest(copy)
    original = run.checkpoint(manifest.step)
    if not original.exists() or not _verify_or_set_aside(run, original):
        copy.rename(original)
    elif read_manifest(original).sha256 == manifest.sha256 and _holds_only_ours(copy):
        files.remove(copy.rename(files.scratch(copy, "deleted")))
    else:
        files.set_aside(copy, "copy")


def _holds_only_ours(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()}
    return names <= {*FILES, MANIFEST_FILE, CODE_FOLDER} and holds_only_ours(folder)


def update_links(run: RunFolder) -> None:
    targets = {"latest": next(iter(run.checkpoints()), None), "best": best(run)}
    for name, target in targets.items():
        link = run.checkpoints_folder / name
        if link.exists() and not link.is_symlink():  # the user put it there during the run
            continue
        if not target:
            link.unlink(missing_ok=True)
            continue
        new_link = files.scratch(link, "link")
        files.remove(new_link)
        try:
            new_link.symlink_to(target.name)
            new_link.replace(link)
        except OSError as error:  # some mounted drives have no links, and nothing needs them
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise


def best(run: RunFolder) -> Path | None:
    scored = [(m.val_loss, folder) for folder, m in manifests(run) if m.val_loss is not None]
    return min(scored)[1] if scored else None


def prune(run: RunFolder, config: TrainConfig, good_until: int) -> None:
    """Delete the checkpoints that the config does not ask to keep.

    The last one up to step `good_until` always stays, because later ones may turn out to have
    diverged. So does one to which the user has added a file, or that links to somewhere else.
    """
    checkpoints = run.checkpoints()
    kept = set(checkpoints[: config.keep_checkpoints])
    kept.update(run.checkpoints(before=good_until + 1)[:1])
    kept.update(run.checkpoint(step) for step in config.keep_steps)
    best_one = best(run) if config.keep_best else None
    old = [f for f in checkpoints if f not in kept and f != best_one and f.name not in LINKS]
    # Hidden first, so that a kill cannot leave half a checkpoint under its own name.
    hidden = [
        folder.rename(files.scratch(folder, "deleted"))
        for folder in old
        if _holds_only_ours(folder) and not folder.is_symlink()
    ]
    update_links(run)
    for folder in hidden:
        files.remove(folder)


def set_aside_from(run: RunFolder, step: int) -> None:
    """Rename the checkpoints from `step` on, so that the run does not resume from them."""
    for folder in set(run.checkpoints()) - set(run.checkpoints(before=step)):
        files.set_aside(folder, "spoilt")
    update_links(run)
