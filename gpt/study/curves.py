"""Overlaid loss curves, with a band from each label's lowest seed to its highest."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from gpt.records.charts import chart, colour
from gpt.records.metrics import StepMetrics
from gpt.records.run_folder import RunFolder

CURVE_POINTS = 60
CURVE_TITLES = {
    "validation-loss.png": "Validation loss",
    "loss-by-tokens.png": "Training loss by tokens",
    "loss-by-time.png": "Training loss by time",
}
# So that a curve which lies on another still shows.
DASHES = ("-", "--", "-.", ":")

Curves = dict[str, list[list[StepMetrics]]]
"""For each label, the histories of its runs."""
Line = tuple[NDArray[np.float64], NDArray[np.float64]]
"""Its x values, and a row of losses for each run."""


def history_with_parents(folder: RunFolder) -> list[StepMetrics]:
    """The run's metrics, with token counts that include those of its parents."""
    history = folder.metrics()
    report = folder.latest_report()
    for metrics in history:
        metrics.tokens += report.tokens_before if report else 0
    return history


def draw_curves(out: Path, curves: Curves) -> dict[str, str]:
    """Returns their titles by file name."""
    curves = {label: [h for h in histories if h] for label, histories in curves.items()}
    longest = max((h[-1].seconds for histories in curves.values() for h in histories), default=0)
    unit, seconds = time_unit(longest)

    def validation(histories: list[list[StepMetrics]]) -> Line:
        losses = [{m.tokens: m.val_loss for m in h if m.val_loss is not None} for h in histories]
        common = [tokens for tokens in losses[0] if all(tokens in run for run in losses)]
        return np.array(common, float), np.array([[run[t] for t in common] for run in losses])

    def by_tokens(histories: list[list[StepMetrics]]) -> Line:
        return _smoothed(histories, "tokens").mean(0), _smoothed(histories, "loss")

    def by_time(histories: list[list[StepMetrics]]) -> Line:
        return _smoothed(histories, "seconds").mean(0) / seconds, _smoothed(histories, "loss")

    for (file, title), line in zip(CURVE_TITLES.items(), (validation, by_tokens, by_time)):
        x = unit if line is by_time else "tokens"
        with chart(out / file, title, x, "nats per token", with_svg=True) as axes:
            if line is not by_time:
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            _draw(axes, {label: line(runs) if runs else None for label, runs in curves.items()})
    return CURVE_TITLES


def time_unit(longest_seconds: float) -> tuple[str, int]:
    if longest_seconds > 3 * 3600:
        return "hours", 3600
    return ("minutes", 60) if longest_seconds > 180 else ("seconds", 1)


def _draw(axes: Axes, lines: dict[str, Line | None]) -> None:
    levels = []
    for index, (label, line) in enumerate(lines.items()):
        if line is None or not len(line[0]):
            continue
        x, losses = line
        shade = colour(index)
        style = ("o" if len(x) < 30 else "") + DASHES[index % len(DASHES)]
        axes.plot(x, losses.mean(0), style, c=shade, lw=1.3, ms=4, mfc="none", gid=label)
        if len(x) > 1:
            axes.fill_between(x, losses.min(0), losses.max(0), fc=shade, alpha=0.15)
        else:
            axes.vlines(x, losses.min(), losses.max(), shade, alpha=0.4)
        if np.isfinite(losses).all() and losses[:, -1].mean() <= losses[:, 0].mean():
            levels += [losses.min(), losses[:, len(x) // 12].max()]
    # Leave the first steps and any blow-up out of view, or they would flatten everything else.
    if len(set(levels)) > 1:
        margin = 0.05 * (max(levels) - min(levels))
        axes.set_ylim(min(levels) - margin, max(levels) + margin)


def _smoothed(histories: list[list[StepMetrics]], key: str) -> NDArray[np.float64]:
    """For each run, the means over equal stretches of the steps that all of them took."""
    steps = min(map(len, histories))
    values = np.array([[getattr(m, key) for m in history[:steps]] for history in histories], float)
    parts = np.array_split(values, min(steps, CURVE_POINTS), axis=1)
    return np.stack([part.mean(1) for part in parts], axis=1)
