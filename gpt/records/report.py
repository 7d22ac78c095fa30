"""report.json and report.md: how a run went."""

import math
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from gpt.config import Config
from gpt.console import duration
from gpt.records import markdown
from gpt.records.metrics import Measured, StepMetrics
from gpt.records.run_record import RunRecord
from gpt.records.scores import Score, score_table

FORMAT_VERSION = 4

LAST_LINE = "The settings are in [config.yaml](config.yaml)."

Status = Literal["completed", "stopped", "diverged", "running", "cut off"]
"""A report.json has one of the first three."""


class Drawn(BaseModel):
    """How much of one dataset a run has trained on."""

    tokens: int
    epochs: float


class RunReport(RunRecord):
    format: int = FORMAT_VERSION
    name: str
    status: Status
    steps: int
    planned_steps: int
    skipped_steps: int
    diverged_at: int | None
    tokens: int
    parameters: int
    active_parameters: int | None = None
    """The parameters that one token passes through."""
    val_loss: float | None
    test_loss: float | None
    test_tokens: int | None
    test_losses: dict[str, Measured] = Field(default_factory=dict)
    """The loss on each of `data.test_sets`."""
    datasets: dict[str, Drawn] = Field(default_factory=dict)
    benchmarks: list[Score] = Field(default_factory=list)
    """The final weights' scores, from `gptlab eval --tasks`."""
    train_seconds: float
    tokens_per_second: float | None
    mfu: float | None
    device: str
    ranks: int
    test_precision: str | None = None
    """The precision in which the validation and test losses were measured."""
    compiled: bool
    microbatch_size: int | None = None
    notes: list[str] = Field(default_factory=list)
    """The reasons for automatic choices, such as why the run was not compiled."""
    resumed: bool
    side_by_side: int
    """How many runs of a study shared the machine."""
    versions: dict[str, str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total_tokens(self) -> int:
        return self.tokens_before + self.tokens

    def as_of(self, history: list[StepMetrics]) -> "RunReport":
        """Bring the report of a run in progress up to date with its metrics."""
        if not history:
            return self
        last = history[-1]
        val_losses = [metrics.val_loss for metrics in history if metrics.val_loss is not None]
        figures = {
            "steps": last.step,
            "skipped_steps": sum(metrics.skipped for metrics in history),
            "tokens": last.tokens,
            "val_loss": val_losses[-1] if val_losses else None,
            "train_seconds": last.seconds,
            "tokens_per_second": last.tokens / last.seconds,
        }
        return self.model_copy(update=figures | {"datasets": {}, "mfu": None})

    def has_test_of(self, other: "RunReport", test_set: str | None = None) -> bool:
        """Whether two runs' test losses, or their losses on `test_set`, can be compared."""
        if self.config.model.context_length != other.config.model.context_length:
            return False
        if test_set:
            return self.test_checksums[test_set] == other.test_checksums[test_set]
        ours, theirs = self.config.data.test, other.config.data.test
        return (
            (ours and ours.start) == (theirs and theirs.start)
            and self.test_tokens == other.test_tokens
            and self.has_same_tokens("validation", other)
        )

    def settles(self, config: Config) -> bool:
        """Whether this report is final, so that running `config` again has nothing to do."""
        if self.status == "diverged":
            return config.train.divergence_patience <= self.config.train.divergence_patience
        return self.status == "completed" and {*config.data.test_sets} <= self.test_losses.keys()

    @property
    def guessing(self) -> float:
        """The loss of a model that finds every token equally likely."""
        return math.log(self.config.model.vocab_size)

    @property
    def is_worse_than_guessing(self) -> bool:
        return self.test_loss is not None and self.test_loss > self.guessing

    @property
    def conditions(self) -> object:
        """Equal for runs whose speeds can be compared. A resumed run may have changed machines."""
        if self.resumed:
            return None
        return self.device, self.ranks, self.side_by_side, self.versions, bool(self.notes)

    def summary(self) -> dict[str, str]:
        """The table that the terminal, report.md and the model card show."""
        where = f" at step {self.diverged_at:,}" if self.diverged_at else ""
        return {"Status": self.status + where} | self._loss_rows() | self._training_rows()

    def _loss_rows(self) -> dict[str, str]:
        rows = {}
        if self.test_loss is not None:
            first, *others = self.config.data.weights
            source = f" of {first}" if others else ""
            rows["Test loss"] = f"{self.test_loss:.6f} over {self.test_tokens:,} tokens{source}"
        elif self.status == "completed":
            rows["Test loss"] = "none, as the dataset holds nothing out"
        for name, loss in self.test_losses.items():
            rows[f"Test loss on {name}"] = f"{loss:.6f}"
        if self.is_worse_than_guessing:
            guess = f"{self.guessing:.3f}"
            rows["Warning"] = f"the test loss is worse than guessing, which scores {guess}"
        if self.val_loss is not None:
            rows["Validation loss"] = f"{self.val_loss:.6f}"
        return rows

    def _training_rows(self) -> dict[str, str]:
        rows = {"Steps": f"{self.steps:,} of {self.planned_steps:,}"}
        if self.skipped_steps:
            rows["Skipped steps"] = f"{self.skipped_steps:,} (gradient not finite)"
        rows["Tokens"] = f"{self.tokens:,}"
        if self.origin:
            rows["Parent"] = self.origin
        if self.code_history:
            rows["Code changed"] = self.code_history
        if self.tokens_before:
            rows["Tokens in all"] = f"{self.total_tokens:,}"
        if len(self.datasets) > 1:
            for name, drawn in self.datasets.items():
                rows[f"From {name}"] = f"{drawn.tokens:,} tokens, {drawn.epochs:.3g} epochs"
        rows["Parameters"] = f"{self.parameters:,}"
        if self.active_parameters not in (None, self.parameters):
            rows["Active parameters"] = f"{self.active_parameters:,}"
        rows["Training time"] = duration(self.train_seconds)
        if self.tokens_per_second:
            rows["Tokens/s"] = f"{self.tokens_per_second:,.0f}"
        if self.mfu:
            rows["MFU"] = f"{self.mfu:.1%}"
        mode = "compiled" if self.compiled else "eager"
        rows["Hardware"] = f"{self.ranks} × {self.device}, {self.precision}, {mode}"
        if self.notes:
            rows["Note"] = " ".join(self.notes)
        return rows

    def to_markdown(self, charts: dict[str, str]) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        if self.code and self.code.commit:
            versions += f"; gptlab's commit {self.code.commit[:12]}"
        return markdown.page(
            f"# {markdown.text(self.name)}",
            markdown.table(["Result", "Value"], [*self.summary().items(), ("Versions", versions)]),
            score_table(self.benchmarks),
            *(f"![{title}]({file})" for file, title in charts.items()),
            LAST_LINE,
        )
