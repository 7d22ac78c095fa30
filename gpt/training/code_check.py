"""Refuse to mix a run's results with other settings, data or code."""

from pathlib import Path
from typing import NamedTuple

from gpt.config.choice import PART_KEYS
from gpt.config.schema import BRANCH_KEYS
from gpt.errors import UserError
from gpt.inference.loading import own_code_advice
from gpt.records.checkpoint import manifests
from gpt.records.code_folder import CODE_FOLDER
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import RunRecord
from gpt.training.code_identity import CodeDifference, logits_difference, source_difference
from gpt.training.spec import RunSpec

OWN_FOLDER = "or give this one a folder of its own with --run-dir"
# A branch may have another schedule.
BRANCH_KINDS = [kind for kind in PART_KEYS if kind != "schedule"]


class Change(NamedTuple):
    """How the code differs from that of an earlier run."""

    difference: CodeDifference
    earlier: RunRecord
    home: Path
    """The checkpoint or the run folder that has the earlier code."""

    @property
    def names(self) -> str:
        return ", ".join(self.difference.names)

    def refusal(self, datasets: Path, remedy: str) -> UserError:
        paragraphs = [
            f"{self.home} was trained with other code. There is a change to {self.names}:",
            str(self.difference),
            f"Change it back (the run's code is in {self.home / CODE_FOLDER}), {remedy}. Or add "
            "--accept-code-change to carry on with both versions, which the report will say.",
        ]
        if any(name.startswith("gpt") for name in self.difference.names):
            paragraphs.append(own_code_advice(self.home, self.earlier, datasets))
        return UserError("\n\n".join(paragraphs).rstrip())


class CodeGuard(NamedTuple):
    datasets: Path
    accepts_changes: bool
    """Whether the user has given --accept-code-change."""

    def check(self, change: Change | None, remedy: str) -> None:
        if change and not self.accepts_changes:
            raise change.refusal(self.datasets, remedy)


def check_same(
    earlier: RunRecord, now: RunRecord, folder: RunFolder, remedy: str = OWN_FOLDER
) -> None:
    """In its settings, its data and its starting weights."""
    changes = now.changes_from(earlier)
    if not changes:
        return
    message = (
        f"{folder.path} holds a different experiment: {'; '.join(changes)}. Change that back to "
        f"continue it, {remedy}."
    )
    keys = {key.split(".")[1] for key in earlier.config.differences(now.config)}
    checkpoints = folder.checkpoints()
    if keys and keys <= set(BRANCH_KEYS) and checkpoints:
        message += (
            f" To carry it further, start a new run with --set train.branch_from={checkpoints[0]}, "
            "or from a checkpoint before its rate fell. It has those of steps "
            f"{folder.listed_steps()}."
        )
    raise UserError(message)


def code_change(
    folder: RunFolder, now: RunRecord, spec: RunSpec, *, check_logits: bool
) -> Change | None:
    """Since the folder's last launch, or for a new branch since its parent's checkpoint."""
    checkpoint, manifest = next(manifests(folder), (None, None))
    earlier = folder.report() or manifest
    if not earlier and spec.branch_point:
        home, parent = spec.branch_point
        difference = source_difference(parent, home, now, spec.code, BRANCH_KINDS)
        return Change(difference, parent, home) if difference else None
    if not earlier:
        return None
    is_kept = manifest and manifest.code == earlier.code
    home = checkpoint if checkpoint and is_kept else folder.path
    difference = source_difference(earlier, home, now, spec.code)
    if check_logits and not difference and home == checkpoint:
        difference = logits_difference(home, now.config)
    return Change(difference, earlier, home) if difference else None
