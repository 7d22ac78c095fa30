"""Which code made a run."""

from typing import Any

from pydantic import BaseModel


class CodeRecord(BaseModel):
    version: str
    commit: str | None = None
    """Where gptlab is a checkout."""
    files: dict[str, str] = {}
    """The SHA-256 of each of the user's files."""
    own_digest: str | None = None
    """Of the definitions that the run can reach in those files. Formats 2 and 3 have none."""
    package_digest: str | None = None
    """The same for gptlab's files."""
    inputs: dict[str, str] = {}
    """The SHA-256 of each file and environment variable that the user's code reads."""
    own_kinds: list[str] = []
    """Those for which the run has a part of the user's."""
    options: dict[str, Any] = {}
    """Of all its parts, with their defaults."""
    depends_on_microbatch: bool = False

    @property
    def fingerprint(self) -> object:
        """Equal for the same code on another machine, where paths may differ."""
        return self.version, self.own_digest, self.package_digest, sorted(self.inputs.values())


class CodeChange(BaseModel):
    """One that the user accepted. The steps after `step` were trained with the new code."""

    step: int
    names: list[str]
    """Of the files and variables that had changed."""

    def __str__(self) -> str:
        return f"{', '.join(self.names)} after step {self.step:,}"
