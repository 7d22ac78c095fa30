"""A model's results on benchmarks."""

from pydantic import BaseModel

from gpt.records import markdown
from gpt.records.metrics import Measured


class Score(BaseModel):
    task: str
    metric: str
    value: Measured
    standard_error: float | None
    items: int | None
    """None for a group of tasks."""
    shots: int
    is_limited: bool
    """Whether only the first items were scored."""
    questions: str = ""
    """A hash of the questions, because two task files can have the same name."""

    @property
    def label(self) -> str:
        """A later score replaces an earlier one of the same label."""
        shots = f", {self.shots}-shot" if self.shots else ""
        first = f", first {self.items or 'items'}" if self.is_limited else ""
        return f"{self.task} {self.metric}{shots}{first}"

    @property
    def figure(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.4f}"
        return f"{self.value:.4f}{error}"


def merged(*lists: list[Score]) -> list[Score]:
    return list({score.label: score for scores in lists for score in scores}.values())


def score_rows(scores: list[Score]) -> list[list[str]]:
    rows = ([s.label, s.figure, f"{s.items:,}" if s.items else ""] for s in scores)
    return [["Benchmark", "Value ± standard error", "Items"], *rows]


def score_table(scores: list[Score]) -> str:
    header, *rows = score_rows(scores)
    return markdown.table(header, rows) if rows else ""
