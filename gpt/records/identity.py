"""Which code made a run, and whether other code would make the same one."""

from typing import Any

from pydantic import BaseModel

from gpt.records.metrics import Measured

# Measurements by another method cannot be compared.
METHOD = 1
# How far a summary may move, as a share of its tensor's norm, and still count as the same.
TOLERANCES = {"init": 2e-5, "model": 2e-5, "gradient": 1e-4, "optimizer": 1e-3, "schedule": 1e-7}
# For the same files on a machine that rounds otherwise, where a sign or a top-k can tip.
TOLERANCE_ELSEWHERE = 0.05
FAINT = 1e-3  # below this share of the largest norm, a gradient is mostly rounding

Summaries = dict[str, list[Measured]]
"""For each of some tensors, its norm and a few projections."""


class CodeRecord(BaseModel):
    version: str
    commit: str | None = None
    """Where gptlab is a checkout."""
    files: dict[str, str] = {}
    """The SHA-256 of each of the user's files."""
    package: dict[str, str] = {}
    """The start of that of each of gptlab's files that have a say in what a run computes."""
    own_kinds: list[str] = []
    """Those for which the run has a part of the user's."""
    options: dict[str, Any] = {}
    """Of all its parts, with their defaults."""
    numbers: dict[str, str] = {}
    """Digests of the numbers in their source. One may matter only late in a run."""
    method: int = METHOD
    rounding: str = ""
    """Equal for machines that round alike."""
    parameters: int = 0
    depends_on_microbatch: bool = False
    behaviour: dict[str, Summaries] = {}
    """What a miniature of the run computed, by the keys of TOLERANCES."""

    def change_from(self, earlier: "CodeRecord") -> str | None:
        """How this code would make another run, and which files are to blame."""
        if self.method != earlier.method:
            return None
        files = _changed(earlier.files, self.files) + _changed(earlier.package, self.package)
        is_elsewhere = not files and self.rounding != earlier.rounding
        what = next(
            (
                f"the {aspect} is not what it was"
                for aspect, tolerance in TOLERANCES.items()
                if not _are_close(
                    earlier.behaviour.get(aspect),
                    self.behaviour.get(aspect),
                    TOLERANCE_ELSEWHERE if is_elsewhere else tolerance,
                    FAINT if aspect == "gradient" else 0,
                )
            ),
            None,
        )
        if self.parameters != earlier.parameters:
            what = f"the model had {earlier.parameters:,} parameters and has {self.parameters:,}"
        if not what and any(earlier.numbers.get(key, n) != n for key, n in self.numbers.items()):
            what = "a number in one of its parts is another"
        for key, value in self.options.items():
            if earlier.options.get(key, value) != value:
                what = f"{key} was {earlier.options[key]} and is now {value}"
        cause = ", ".join(files) or "something that its parts import, read or refer to"
        return what and f"{what}, after a change to {cause}"


def _changed(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [name for name in after | before if before.get(name) != after.get(name)]


def _are_close(
    before: Summaries | None, after: Summaries | None, tolerance: float, faint: float
) -> bool:
    if before is None or after is None:
        return True
    if before.keys() != after.keys():
        return False
    floor = faint * max((norm for norm, *_ in before.values()), default=0)
    return all(
        str(a) == str(b) or abs(a - b) <= tolerance * max(summary[0], floor)
        for name, summary in before.items()
        for a, b in zip(summary, after[name])
    )
