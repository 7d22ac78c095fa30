"""Refuse to mix a run's results with other code, unless the user accepts that."""

from pathlib import Path
from typing import NamedTuple

from gpt.config.choice import PART_KEYS
from gpt.errors import UserError
from gpt.inference.loading import own_code_advice
from gpt.records.checkpoint import manifests
from gpt.records.code_folder import CODE_FOLDER
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import RunRecord
from gpt.training.code_identity import CodeDifference, logits_difference, source_difference
from gpt.training.spec import RunSpec

# A branch may have another schedule.
BRANCH_KINDS = [kind for kind in PART_KEYS if kind != "schedule"]


class Change(NamedTuple):
    """How the code differs from that of an earlier run."""

    difference: CodeDifference
    earlier: RunRecord
    home: Path
    """The checkpoint or the run folder that has the earlier code."""

    def refusal(self, datasets: Path, remedy: str) -> UserError:
        names = ", ".join(self.difference.names)
        lines = [
            f"{self.home} was trained with other code. There is a change to {names}:",
            str(self.difference),
            f"Change it back (the run's code is in {self.home / CODE_FOLDER}), {remedy}. Or add "
            "--accept-code-change to carry on with both versions, which the report will say.",
        ]
        if any(name.startswith("gpt") for name in self.difference.names):
            lines.append(own_code_advice(self.home, self.earlier, datasets))
        return UserError("\n\n".join(filter(None, lines)))


def code_change(
    folder: RunFolder, now: RunRecord, recipe: RunSpec, *, check_logits: bool
) -> Change | None:
    """Since the folder's last launch, or for a new branch since its parent's checkpoint."""
    checkpoint, manifest = next(manifests(folder), (None, None))
    earlier = folder.report() or manifest
    if not earlier and recipe.trunk:
        home, parent = recipe.trunk
        difference = source_difference(parent, home, now, recipe.code, BRANCH_KINDS)
        return Change(difference, parent, home) if difference else None
    if not earlier:
        return None
    is_kept = manifest and manifest.code == earlier.code
    home = checkpoint if checkpoint and is_kept else folder.path
    difference = source_difference(earlier, home, now, recipe.code)
    if check_logits and not difference and home == checkpoint:
        difference = logits_difference(home, now.config)
    return Change(difference, earlier, home) if difference else None
