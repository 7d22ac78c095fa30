"""The parent of a run: the model whose weights it started from."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel


class Start(BaseModel):
    """What `train.init_from` or `train.branch_from` named when the run began."""

    sha256: str
    is_branch: bool = False
    name: str | None = None
    """The name of the parent's run folder, without its path."""
    step: int | None = None
    """The parent's step, if it is a gptlab run."""
    tokens: int = 0
    """How many tokens the parent and its own parents trained on, as far as is known."""
    are_all_known: bool = False
    tokens_before: int = 0
    """How many of them this run's steps do not count. A branch counts its parent's steps."""
    visits: dict[str, list[tuple[int, str | None, int]]] = {}
    """What those earlier tokens consumed of each training file, by the file's fingerprint."""
    added_tokens: dict[str, Any] = {}

    def checkpoint_in(self, name: str) -> str:
        """A path that still names the parent's weights if the run `name` is trained further."""
        if self.step is None or "checkpoints" in Path(name).parts:
            return name
        return f"{name}/checkpoints/step-{self.step:08}"
