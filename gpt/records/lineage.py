"""What a run started from, where that was not its own initial weights."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel


class Start(BaseModel):
    """What `train.init_from` or `train.branch_from` named when the run began."""

    sha256: str
    is_branch: bool = False
    name: str | None = None
    """The parent's run folder's, without its path."""
    step: int | None = None
    """The parent's, if it is a run of ours."""
    tokens: int = 0
    """That the parent and its own ancestors had trained on, as far as is known."""
    are_all_known: bool = False
    tokens_before: int = 0
    """Those of them that the run's own steps do not count. A branch has its parent's steps."""
    visits: dict[str, list[tuple[int, str | None, int]]] = {}
    """By a training file's fingerprint, what those earlier tokens took of it."""
    added_tokens: dict[str, Any] = {}

    def checkpoint_in(self, name: str) -> str:
        """Its name for good, where `name` is a run that may train on."""
        is_fixed = self.step is None or "checkpoints" in Path(name).parts
        return name if is_fixed else f"{name}/checkpoints/step-{self.step:08}"
