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
    """What a run has taken from one dataset."""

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
    """Those that one token passes through. Format 1 did not record it."""
    val_loss: float | None
    test_loss: float | None
    test_tokens: int | None
    test_losses: dict[str, Measured] = Field(default_factory=dict)
    """On each of `data.test_sets`."""
    datasets: dict[str, Drawn] = Field(default_factory=dict)
    benchmarks: list[Score] = Field(default_factory=list)
    """Of the final weights, by `gptlab eval --tasks`."""
    train_seconds: float
    tokens_per_second: float | None
    mfu: float | None
    device: str
    ranks: int
    test_precision: str | None = None
    """Of the validation and test losses. Before format 3 it was always `precision`."""
    compiled: bool
    microbatch_size: int | None = None
    """Format 1 did not record it."""
    notes: list[str] = Field(default_factory=list)
    """About automatic choices, such as why the run was not compiled."""
    resumed: bool
    side_by_side: int
    """How many runs of a study shared the machine."""
    versions: dict[str, str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total_tokens(self) -> int:
        return self.tokens_before + self.tokens

    def as_of(self, history: list[StepMetrics]) -> "RunReport":
        """For a run in progress."""
        if not history:
            return self
        last, measured = history[-1], [m.val_loss for m in history if m.val_loss is not None]
        figures = {
            "steps": last.step,
            "skipped_steps": sum(metrics.skipped for metrics in history),
            "tokens": last.tokens,
            "val_loss": measured[-1] if measured else None,
            "train_seconds": last.seconds,
            "tokens_per_second": last.tokens / last.seconds,
        }
        return self.model_copy(update=figures | {"datasets": {}, "mfu": None})

    def has_test_of(self, other: "RunReport", test_set: str | None = None) -> bool:
        """Whether the two test losses can be compared: the runs' own, or those on a test set."""
        if test_set:
            one, two = (
                (r.test_checksums[test_set], r.config.model.context_length) for r in (self, other)
            )
            return one == two
        ours, theirs = (
            (r.config.data.test and r.config.data.test.start, r.config.model.context_length)
            for r in (self, other)
        )
        is_alike = ours == theirs and self.test_tokens == other.test_tokens
        return is_alike and self.shares_tokens("validation", other)

    def settles(self, config: Config) -> bool:
        """Whether a run with this config has nothing left to do."""
        patience = config.train.divergence_patience, self.config.train.divergence_patience
        if self.status == "diverged":
            return patience[0] <= patience[1]
        return self.status == "completed" and {*config.data.test_sets} <= self.test_losses.keys()

    @property
    def guessing(self) -> float:
        return math.log(self.config.model.vocab_size)

    @property
    def is_worse_than_guessing(self) -> bool:
        return self.test_loss is not None and self.test_loss > self.guessing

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
            "Test loss": self._test_in_words(),
            **{f"Test loss on {name}": f"{loss:.6f}" for name, loss in self.test_losses.items()},
            "Warning": self.is_worse_than_guessing
            and f"the test loss is worse than guessing, which scores {self.guessing:.3f}",
            "Validation loss": self.val_loss is not None and f"{self.val_loss:.6f}",
            "Steps": f"{self.steps:,} of {self.planned_steps:,}",
            "Skipped steps": self.skipped_steps and f"{self.skipped_steps:,} (gradient not finite)",
            "Tokens": f"{self.tokens:,}",
            "Parent": self.origin,
            "Code changed": self.code_history,
            "Tokens in all": self.tokens_before and f"{self.total_tokens:,}",
            **{
                f"From {name}": f"{drawn.tokens:,} tokens, {drawn.epochs:.3g} epochs"
                for name, drawn in self.datasets.items()
                if len(self.datasets) > 1
            },
            "Parameters": f"{self.parameters:,}",
            "Active parameters": self.active_parameters not in (None, self.parameters)
            and f"{self.active_parameters:,}",
            "Training time": duration(self.train_seconds),
            "Tokens/s": self.tokens_per_second and f"{self.tokens_per_second:,.0f}",
            "MFU": self.mfu and f"{self.mfu:.1%}",
            "Hardware": f"{self.ranks} × {self.device}, {self.precision}, {mode}",
            "Note": " ".join(self.notes) or None,
        }
        return {label: value for label, value in rows.items() if isinstance(value, str)}

    def _test_in_words(self) -> str | None:
        if self.test_loss is None:
            return "none, as the dataset holds nothing out" if self.status == "completed" else None
        first, *others = self.config.data.weights
        source = f" of {first}" if others else ""
        return f"{self.test_loss:.6f} over {self.test_tokens:,} tokens{source}"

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
