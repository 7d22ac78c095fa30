"""Which code made a run."""

from typing import Any

from pydantic import BaseModel


class CodeRecord(BaseModel):
    version: str
    commit: str | None = None
    """gptlab's git commit, if it runs from a checkout."""
    files: dict[str, str] = {}
    """The SHA-256 of each of the user's files."""
    own_digest: str | None = None
    """A hash of the definitions that the run can reach in those files."""
    package_digest: str | None = None
    """The same for gptlab's files."""
    inputs: dict[str, str] = {}
    """The SHA-256 of each file and environment variable that the user's code reads."""
    own_kinds: list[str] = []
    """The kinds of part, such as `norm`, for which the run uses the user's own code."""
    options: dict[str, Any] = {}
    """The options of all the run's parts, including those left at their defaults."""
    depends_on_microbatch: bool = False

    @property
    def fingerprint(self) -> object:
        """Equal for the same code on another machine, where paths may differ."""
        return self.version, self.own_digest, self.package_digest, sorted(self.inputs.values())


class CodeChange(BaseModel):
    """A change that the user accepted. The steps after `step` were trained with the new code."""

    step: int
    names: list[str]
    """The files and environment variables that changed."""

    def __str__(self) -> str:
        return f"{', '.join(self.names)} after step {self.step:,}"
