"""Several runs side by side: a table, and overlaid curves."""

import os
from pathlib import Path

import numpy as np
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from gpt import files
from gpt.console import duration
from gpt.errors import UserError
from gpt.records import markdown
from gpt.records.charts import chart, colour
from gpt.records.metrics import StepMetrics
from gpt.records.pictures import foreign_pictures
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder

SIGNATURE = "<!-- Written by gptlab, and replaced when the same command runs again. -->"
CURVE_POINTS = 60
CURVE_FILES = {"tokens": "loss-by-tokens.png", "seconds": "loss-by-time.png"}

Curves = dict[str, list[list[StepMetrics]]]
"""For each label, the histories of its runs."""


def check_replaceable(out: Path, *more_pictures: str) -> None:
    """Refuse a folder in which the page or a picture would cover somebody's own."""
    page = out / "report.md"
    text = markdown.read_if_ours(page, SIGNATURE)
    foreign = [page] if os.path.lexists(page) and not text else []
    foreign += foreign_pictures(out, [*CURVE_FILES.values(), *more_pictures], text or "")
    files.refuse_foreign(foreign, "choose another --out")


def compare_runs(paths: list[Path], out: Path) -> tuple[list[list[str]], str]:
    """Write report.md and its pictures. Returns the table and a remark on it."""
    check_replaceable(out)
    if "arms" in files.peek_json(out / "study.json"):
        raise UserError(f"{out} holds a study's report. Choose another --out.")
    resolved = list(dict.fromkeys(path.resolve() for path in paths))
    common = os.path.commonpath([path.parent for path in resolved])
    folders = {str(path.relative_to(common)): RunFolder(path) for path in resolved}
    reports: dict[str, RunReport] = {}
    for name, folder in folders.items():
        if (report := folder.report()) is None:
            raise UserError(f"{folder.path} has no report.json. Name runs that have ended.")
        reports[name] = report

    table, remark = _table(reports)
    out.mkdir(parents=True, exist_ok=True)
    pictures = draw_curves(out, {name: [folder.metrics()] for name, folder in folders.items()})
    page = markdown.page(
        "# Runs side by side",
        markdown.table(table[0], table[1:]),
        remark,
        *(f"![{title}]({file})" for file, title in pictures.items()),
        SIGNATURE,
    )
    files.write_whole(out / "report.md", markdown.sealed(page))
    return table, remark


def _table(reports: dict[str, RunReport]) -> tuple[list[list[str]], str]:
    tests: list[RunReport] = []  # the first run on each
    for report in reports.values():
        if report.test_loss is not None and not any(map(report.has_test_of, tests)):
            tests.append(report)
    names = list(reports)
    if len(tests) > 1:
        remark = "Not ranked: only runs with the same test number had the same tokens and context."
    else:
        names.sort(key=lambda name: (reports[name].test_loss is None, reports[name].test_loss))
        remark = "Lowest test loss first. One run each cannot tell an effect from seed noise."
    rows = [["Run", "Status", "Tokens", "Time", "Tokens/s", "Test loss", "Hardware"]]
    for name in names:
        report, facts = reports[name], reports[name].summary()
        loss = "" if report.test_loss is None else f"{report.test_loss:.6f}"
        if loss and len(tests) > 1:
            loss += f" (test {[*map(report.has_test_of, tests)].index(True) + 1})"
        speed = [duration(report.train_seconds), facts.get("Tokens/s", "")]
        status = facts["Status"] + (", worse than guessing" if "Warning" in facts else "")
        rows.append([name, status, facts["Tokens"], *speed, loss, facts["Hardware"]])
    return rows, remark


def draw_curves(out: Path, curves: Curves) -> dict[str, str]:
    """Training loss by tokens and by time. A band runs from the lowest seed to the highest."""
    pictures = {}
    for key, file in CURVE_FILES.items():
        pictures[file] = title = f"Training loss by {key}"
        with chart(out / file, title, key, "nats per token") as axes:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            levels = []
            for index, (label, histories) in enumerate(curves.items()):
                if not (histories := [history for history in histories if history]):
                    continue
                x, losses = _smoothed(histories, key).mean(0), _smoothed(histories, "loss")
                axes.plot(x, losses.mean(0), c=colour(index), lw=1.2, gid=label)
                axes.fill_between(x, losses.min(0), losses.max(0), fc=colour(index), alpha=0.15)
                if np.isfinite(losses).all() and losses[:, -1].mean() < losses[:, 0].mean():
                    levels += [losses.min(), losses.mean(0)[len(x) // 12]]
            if levels:  # the first steps' fall, or a blow-up, would flatten everything else
                margin = 0.05 * (max(levels) - min(levels))
                axes.set_ylim(min(levels) - margin, max(levels) + margin)
    return pictures


def _smoothed(histories: list[list[StepMetrics]], key: str) -> NDArray[np.float64]:
    """For each run, the means over equal stretches of the steps that all of them took."""
    steps = min(map(len, histories))
    values = np.array([[getattr(m, key) for m in history[:steps]] for history in histories], float)
    return np.stack(
        [part.mean(1) for part in np.array_split(values, min(steps, CURVE_POINTS), 1)], 1
    )
