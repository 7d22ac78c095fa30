"""A checkpoint's folder as a record: its manifest, whether it is whole, and which ones to keep."""

import errno
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from gpt import files
from gpt.config import TrainConfig
from gpt.console import say
from gpt.errors import first_line
from gpt.records.code_folder import CODE_FOLDER, holds_only_ours
from gpt.records.run_folder import LINKS, MANIFEST_FILE, WEIGHTS_FILE, RunFolder, read_record
from gpt.records.run_record import RunRecord

FORMAT_VERSION = 4
OPTIMIZER_FILE = "optimizer.safetensors"
METRICS_FILE = "metrics.jsonl"
FILES = (WEIGHTS_FILE, OPTIMIZER_FILE, METRICS_FILE)


class Manifest(RunRecord):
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
    sealed = manifest.model_copy(update={"sha256": {n: files.checksum(folder / n) for n in FILES}})
    (folder / MANIFEST_FILE).write_text(sealed.model_dump_json(indent=2) + "\n", "utf-8")


def read_manifest(folder: Path) -> Manifest:
    return read_record(folder / MANIFEST_FILE, Manifest, FORMAT_VERSION)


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
    return next((read_manifest(f) for f in run.checkpoints() if _is_whole(run, f)), None)


def _is_whole(run: RunFolder, folder: Path) -> bool:
    """One that is not is set aside."""
    problem = damage(folder)
    if not problem and folder.name not in (*LINKS, run.checkpoint(read_manifest(folder).step).name):
        problem = "it holds another step"
    if problem:
        aside = files.set_aside(folder, "damaged")
        say(f"{folder} is damaged: {problem}. Set aside as {aside.name}.")
    return not problem


def _adopt(run: RunFolder, copy: Path) -> None:
    """Give a checkpoint that was copied through a link its own name, unless it is there already."""
    if not _is_whole(run, copy):
        return
    manifest = read_manifest(copy)
    original = run.checkpoint(manifest.step)
    if not original.exists() or not _is_whole(run, original):
        copy.rename(original)
    elif read_manifest(original).sha256 == manifest.sha256 and _holds_only_ours(copy):
        files.remove(copy.rename(files.scratch(copy, "deleted")))
    else:
        files.set_aside(copy, "copy")


def _holds_only_ours(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()}
    return names <= {*FILES, MANIFEST_FILE, CODE_FOLDER} and holds_only_ours(folder)


def newest_manifest(run: RunFolder) -> Manifest | None:
    """A look that checks and changes nothing."""
    return next((manifest for _, manifest in manifests(run)), None)


def update_links(run: RunFolder) -> None:
    for name, target in (("latest", next(iter(run.checkpoints()), None)), ("best", best(run))):
        fresh = files.scratch(link := run.checkpoints_folder / name, "link")
        if link.exists() and not link.is_symlink():  # put there while the run was going
            continue
        if not target:
            link.unlink(missing_ok=True)
        else:
            files.remove(fresh)
            try:
                fresh.symlink_to(target.name)
                fresh.replace(link)
            except OSError as error:  # some mounted drives have no links, and nothing needs them
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise


def best(run: RunFolder) -> Path | None:
    scored = [(m.val_loss, folder) for folder, m in manifests(run) if m.val_loss is not None]
    return min(scored)[1] if scored else None


def prune(run: RunFolder, config: TrainConfig, good_until: int) -> None:
    """Later checkpoints may yet turn out to have diverged, so the last good one stays too.

    So does one to which the user has added a file, or that is a link to somewhere else.
    """
    spared = {*run.checkpoints(before=good_until + 1)[:1], best(run) if config.keep_best else None}
    spared |= set(map(run.checkpoint, config.keep_steps))
    keep = config.keep_checkpoints
    old = [f for f in run.checkpoints()[keep:] if f not in spared and f.name not in LINKS]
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
    """Keep a resume from what was saved once a fault had begun to spoil the run."""
    for folder in set(run.checkpoints()) - set(run.checkpoints(before=step)):
        files.set_aside(folder, "spoilt")
    update_links(run)


def manifests(run: RunFolder) -> Iterator[tuple[Path, Manifest]]:
    for folder in run.checkpoints():
        try:
            yield folder, read_manifest(folder)
        except (ValueError, FileNotFoundError):
            continue  # reported if it is ever needed
