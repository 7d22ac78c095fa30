"""Keep a run's report.md and charts fresh, in a fixed small fraction of its time."""

import time

from gpt import files
from gpt.records.metrics import StepMetrics
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.training.callbacks import Callback

PAGE_FRACTION, CHARTS_FRACTION = 0.001, 0.006
LEAST_PAUSE_SECONDS = 2
# Charts take about half a second, which a shorter run cannot spare. It draws them when it ends.
SHORTEST_CHARTED_SECONDS = 75


class LivePage(Callback):
    def __init__(self, folder: RunFolder, report: RunReport, history: list[StepMetrics]) -> None:
        """`report` is as it stands at the launch. `history` is the run's own list, which grows."""
        self.folder = folder
        self.report = report
        self.history = history
        self.charts: dict[str, str] = {}
        self.page_due = self.charts_due = time.monotonic() + LEAST_PAUSE_SECONDS
        files.write_whole(folder.progress_file, report.model_dump_json())

    def log(self, metrics: list[StepMetrics]) -> None:
        started = time.monotonic()
        if started < self.page_due:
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
            self.charts_due = _due(time.monotonic() - before, CHARTS_FRACTION)
            drawing = time.monotonic() - started
        self.folder.write_page(report, self.charts)
        self.page_due = _due(time.monotonic() - started - drawing, PAGE_FRACTION)


def _due(cost: float, fraction: float) -> float:
    return time.monotonic() + max(LEAST_PAUSE_SECONDS, cost / fraction)
