"""report.json and report.md: how a run went."""

from typing import Literal

from pydantic import BaseModel

from gpt.config import Config
from gpt.console import duration
from gpt.records import markdown

FORMAT_VERSION = 2

Status = Literal["completed", "stopped", "diverged"]


class Experiment(BaseModel):
    """Everything that a run's result is a function of."""

    config: Config
    fingerprints: dict[str, str]


class RunReport(Experiment):
    format: int = FORMAT_VERSION
    name: str
    status: Status
    steps: int
    planned_steps: int
    skipped_steps: int
    diverged_at: int | None
    tokens: int
    parameters: int
    val_loss: float | None
    test_loss: float | None
    test_tokens: int | None
    train_seconds: float
    tokens_per_second: float | None
    mfu: float | None
    device: str
    ranks: int
    precision: str
    compiled: bool
    microbatch_size: int | None = None
    """Format 1 did not record it."""
    notes: list[str] = []
    """About automatic choices, such as why the run was not compiled."""
    resumed: bool
    side_by_side: int
    """How many runs of a study shared the machine."""
    versions: dict[str, str]

    @property
    def test(self) -> object:
        """Equal for runs whose test losses can be compared."""
        data, length = self.config.data, self.config.model.context_length
        return (
            self.fingerprints["validation"],
            data.test and data.test.start,
            self.test_tokens,
            length,
        )

    @property
    def conditions(self) -> object:
        """Equal for runs whose speeds can be compared. A resumed run may have had several."""
        machine = (self.device, self.ranks, self.side_by_side, self.versions)
        return None if self.resumed else (*machine, bool(self.notes))

    def summary(self) -> dict[str, str]:
        """The figures as people read them."""
        where = f" at step {self.diverged_at:,}" if self.diverged_at else ""
        mode = "compiled" if self.compiled else "eager"
        rows = {
            "Status": self.status + where,
            "Test loss": self.test_loss is not None
            and f"{self.test_loss:.6f} over {self.test_tokens:,} tokens",
            "Validation loss": self.val_loss is not None and f"{self.val_loss:.6f}",
            "Steps": f"{self.steps:,} of {self.planned_steps:,}",
            "Skipped steps": self.skipped_steps and f"{self.skipped_steps:,} (gradient not finite)",
            "Tokens": f"{self.tokens:,}",
            "Parameters": f"{self.parameters:,}",
            "Training time": duration(self.train_seconds),
            "Tokens/s": self.tokens_per_second and f"{self.tokens_per_second:,.0f}",
            "MFU": self.mfu and f"{self.mfu:.1%}",
            "Hardware": f"{self.ranks} × {self.device}, {self.precision}, {mode}",
            "Note": " ".join(self.notes) or None,
        }
        return {label: value for label, value in rows.items() if isinstance(value, str)}

    def to_markdown(self, charts: dict[str, str]) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return markdown.page(
            f"# {markdown.text(self.name)}",
            markdown.table(["Result", "Value"], [*self.summary().items(), ("Versions", versions)]),
            *(f"![{title}]({file})" for file, title in charts.items()),
            "The settings are in [config.yaml](config.yaml).",
        )
