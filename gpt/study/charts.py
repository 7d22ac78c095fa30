"""Pictures of a study's differences: at one rung, and against compute."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from gpt.console import printable
from gpt.records.charts import colour, figure
from gpt.study.results import RungResult, StudyResult

DIFFERENCES_FILE = "differences.png"
LADDER_FILE = "ladder.png"


def draw_differences(out: Path, rung: RungResult, result: StudyResult) -> dict[str, str]:
    baseline = {run.seed: run.test_loss for run in rung.arms[result.baseline].runs}
    names = [name for name in rung.arms if name != result.baseline]
    if not names:
        return {}
    row_height = max(0.5, 0.06 * len(baseline))
    height = min(40, 1.4 + row_height * len(names))
    with figure(out / DIFFERENCES_FILE, height=height, with_svg=True) as canvas:
        axes = canvas.add_subplot(
            title="The mean with its 95% interval, and below it each seed",
            xlabel=_difference_label(result),
        )
        axes.axvspan(-result.margin, result.margin, color="0.9", lw=0)
        axes.axvline(0, c="0.4", lw=0.8)
        for row, name in enumerate(names):
            arm = rung.arms[name]
            shade = colour(list(rung.arms).index(name))
            pairs = [(run.test_loss, baseline[run.seed]) for run in arm.runs]
            points = [a - b for a, b in pairs if a is not None and b is not None]
            if arm.difference is not None:
                # Each seed has a height of its own, so that equal ones do not cover each other.
                heights = row + np.linspace(-0.12, 0.42, len(baseline))[: len(points)]
                axes.plot(points, heights, "o", c=shade, ms=2.5, mew=0)
                axes.plot(arm.difference, row - 0.3, "D", c=shade, ms=5)
            if arm.interval:
                axes.plot(arm.interval, [row - 0.3] * 2, c=shade, lw=2)
            axes.axhline(row + 0.5, c="0.92", lw=0.8)
        axes.set_yticks(range(len(names)), map(printable, names))
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.grid(False, axis="y")
        verdicts = axes.secondary_yaxis("right")
        verdicts.set_yticks(range(len(names)), [rung.arms[n].verdict or "" for n in names])
        verdicts.tick_params(length=0)
    return {DIFFERENCES_FILE: "Differences in test loss"}


def draw_ladder(out: Path, result: StudyResult) -> dict[str, str]:
    """A panel for each arm, as their differences can be of very different sizes."""
    if not result.trends:
        return {}
    count = len(result.trends)
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    with figure(out / LADDER_FILE, 1 + 3.6 * columns, 0.6 + 2.7 * rows, with_svg=True) as canvas:
        canvas.supxlabel("FLOPs of a run", size="medium")
        canvas.supylabel(_difference_label(result, "\n"), size="medium", ma="center")
        for number, (name, trend) in enumerate(result.trends.items(), 1):
            axes = canvas.add_subplot(rows, columns, number, title=f"{printable(name)}: {trend}")
            _draw_trend(axes, name, result)
    return {LADDER_FILE: "Differences against compute"}


def _draw_trend(axes: Axes, name: str, result: StudyResult) -> None:
    shade = colour(list(result.arms).index(name))
    flops = [rung.flops or 1 for rung in result.rungs.values()]
    arms = [rung.arms[name] for rung in result.rungs.values()]
    axes.axhspan(-result.margin, result.margin, color="0.9", lw=0)
    axes.axhline(0, c="0.4", lw=0.8)
    axes.plot(flops, np.array([arm.difference for arm in arms], float), "D-", c=shade, ms=4, lw=1)
    for x, arm in zip(flops, arms):
        if arm.interval:
            axes.plot([x, x], arm.interval, c=shade, lw=2)
        place = axes.get_xaxis_transform()
        axes.text(x, 0.98, arm.verdict or "", transform=place, ha="center", va="top", size="small")
    axes.set(xscale="log", xlim=(min(flops) / 2.2, max(flops) * 2.2))
    axes.margins(y=0.18)
    axes.minorticks_off()
    labels = [f"{x:.1e}\n{printable(rung)}" for x, rung in zip(flops, result.rungs)]
    axes.set_xticks(flops, labels, size="small")


def _difference_label(result: StudyResult, gap: str = " ") -> str:
    return f"test loss minus that of {printable(result.baseline)}{gap}(shaded: ±{result.margin})"
