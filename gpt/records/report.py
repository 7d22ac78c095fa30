"""report.json and report.md: how a run went."""

import math
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from gpt.config import Config
from gpt.console import duration
from gpt.hub_client import HUB_ID
from gpt.records import markdown
from gpt.records.identity import CodeRecord
from gpt.records.lineage import Start
from gpt.records.metrics import Measured, StepMetrics
from gpt.records.scores import Score, score_table

FORMAT_VERSION = 2

# What stands in published records for a path on the user's machine.
LOCAL_DATASET, LOCAL_MODEL = "a-local-dataset", "a-local-model"
LAST_LINE = "The settings are in [config.yaml](config.yaml)."

Status = Literal["completed", "stopped", "diverged", "running", "cut off"]
"""A report.json has one of the first three."""


class Experiment(BaseModel):
    """Everything that a run's result is a function of."""

    config: Config
    fingerprints: dict[str, str]
    """Of a sample of each token file."""
    checksums: dict[str, str] = {}
    """Of all its tokens. Format 1 has none."""
    test_checksums: dict[str, str] = {}
    """Of the validation file of each of `data.test_sets`."""
    hub_datasets: list[str] = []
    """The public Hub datasets that tokens were downloaded from."""
    code: CodeRecord | None = None
    """Format 1 has none."""
    fixed_microbatch: int | None = None
    """The sequences in a microbatch, if a part's added loss makes the result depend on that."""
    start: Start | None = None
    """Format 1 has none."""

    @property
    def tokens_before(self) -> int:
        """That the model was trained on before its run's first step, as far as is known."""
        return self.start.tokens_before if self.start else 0

    @property
    def origin(self) -> str | None:
        """Its parent, in words."""
        if not (name := self.config.train.parent) or not (start := self.start):
            return name and Path(name).name
        name = start.name or (name if HUB_ID.fullmatch(name) else Path(name).name)
        words = f"branched from {name}" if start.is_branch else f"from the weights of {name}"
        words += "" if start.step is None else f" at step {start.step:,}"
        least = "" if start.are_all_known else "at least "
        return words + (f", after {least}{start.tokens:,} tokens" if start.tokens else "")

    def has_tokens(self, name: str, fingerprint: str | None, checksum: str | None) -> bool:
        """Whether its `train` or its `validation` file is that one, as far as can be told."""
        own = self.checksums.get(name)
        is_edited = own and checksum and own != checksum
        return self.fingerprints.get(name) == fingerprint and not is_edited

    def shares_tokens(self, name: str, other: "Experiment") -> bool:
        return self.has_tokens(name, other.fingerprints.get(name), other.checksums.get(name))

    def changes_from(self, earlier: "Experiment") -> list[str]:
        """What makes this another experiment."""
        settings, code = earlier.config.differences(self.config), None
        if self.code and earlier.code:
            # An option counts by its value, whether that is in the config or is its default.
            old, new = earlier.code.options, self.code.options
            settings = {
                key: pair
                for key, pair in settings.items()
                if key not in old | new or (key in old and key in new and old[key] != new[key])
            }
            code = self.code.change_from(earlier.code)
        if self.start and earlier.start:  # they count by their values, whatever their name
            settings.pop("train.init_from", None)
            settings.pop("train.branch_from", None)
        changes = [
            f"{key} was {before} and is now {after}"
            for key, (before, after) in settings.items()
            if not (before == LOCAL_MODEL and after)
        ]
        changes = changes or ([code] if code else [])
        if self.start and earlier.start and self.start.sha256 != earlier.start.sha256:
            changes.append(
                f"{self.config.train.parent} has other weights than the run "
                "began from, so name those in its place: they were in "
                + earlier.start.checkpoint_in(earlier.config.train.parent or "")
            )
        if _shares(self.config) != _shares(earlier.config):
            was, now = (" : ".join(_shares(e.config)) for e in (earlier, self))
            changes.append(f"the shares in data.dataset were {was} and are now {now}")
        changes += [
            f"the tokens of the test set {name} have changed"
            for name, checksum in self.test_checksums.items()
            if earlier.test_checksums.get(name, checksum) != checksum
        ]
        sizes = earlier.fixed_microbatch, self.fixed_microbatch
        if all(sizes) and sizes[0] != sizes[1]:
            changes.append(
                "a part's added loss depends on the microbatch, which had {} sequences and now has "
                "{}, from train.microbatch_size and the number of ranks".format(*sizes)
            )
        return changes + [
            f"the fingerprint of {side}.safetensors{place and f' in dataset {place}'} has changed"
            for name in self.fingerprints
            if not self.shares_tokens(name, earlier)
            for side, _, place in [name.partition(" ")]
        ]


def _shares(config: Config) -> list[str]:
    weights = config.data.weights.values()
    return [f"{weight / sum(weights):.9g}" for weight in weights]


class Drawn(BaseModel):
    """What a run has taken from one dataset."""

    tokens: int
    epochs: float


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
    active_parameters: int | None = None
    """Those that one token passes through. Format 1 did not record it."""
    val_loss: float | None
    test_loss: float | None
    test_tokens: int | None
    test_losses: dict[str, Measured] = {}
    """On each of `data.test_sets`."""
    datasets: dict[str, Drawn] = {}
    benchmarks: list[Score] = []
    """Of the final weights, by `gptlab eval --tasks`."""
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
