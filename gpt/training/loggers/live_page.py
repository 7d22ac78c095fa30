"""Keep a run's report.md and charts fresh, in a fixed small share of its time."""

import time

from gpt import files
from gpt.records.metrics import StepMetrics
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder

PAGE_SHARE, CHARTS_SHARE = 0.001, 0.006
LEAST_PAUSE_SECONDS = 2
# Charts take about half a second, which a shorter run cannot spare. It draws them when it ends.
SHORTEST_CHARTED_SECONDS = 75


class LivePage:
    name = "Refreshing report.md"

    def __init__(self, folder: RunFolder, history: list[StepMetrics]) -> None:
        """`history` is the run's own list, which grows."""
        self.folder, self.history = folder, history
        self.charts: dict[str, str] = {}
        self.page_due = self.charts_due = time.monotonic() + LEAST_PAUSE_SECONDS

    def begin(self, report: RunReport) -> None:
        self.report = report
        files.write_whole(self.folder.progress_file, report.model_dump_json())

    def log(self, steps: list[StepMetrics]) -> None:
        if (started := time.monotonic()) < self.page_due:
            return
        self.folder.check_is_ours()
        report, drawing = self.report.as_of(self.history), 0.0
        is_long = (
            report.train_seconds / report.steps * report.planned_steps > SHORTEST_CHARTED_SECONDS
        )
        if is_long and started >= self.charts_due:
            import gpt.records.charts  # noqa: F401 (the end of the run would load it anyway)

            before = time.monotonic()
            self.charts = self.folder.draw(report, self.history)
            self.charts_due = _due(time.monotonic() - before, CHARTS_SHARE)
            drawing = time.monotonic() - started
        self.folder.write_page(report, self.charts)
        self.page_due = _due(time.monotonic() - started - drawing, PAGE_SHARE)

    def finish(self, report: RunReport) -> None: ...


def _due(cost: float, share: float) -> float:
    return time.monotonic() + max(LEAST_PAUSE_SECONDS, cost / share)
