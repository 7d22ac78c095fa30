"""Charts: their common look, and those of a single run."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from gpt import files
from gpt.console import printable
from gpt.records.markdown import sealed
from gpt.records.metrics import LayerProbe, StepMetrics
from gpt.records.pictures import METADATA
from gpt.records.report import RunReport
from gpt.records.run_record import RunRecord

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "grid.color": "0.92",
    "legend.frameon": False,
    "svg.hashsalt": "gptlab",  # for the same bytes every time
    "text.parse_math": False,  # a $ in a run's name is a dollar sign
}
# The title and the unit of each metric's chart.
METRICS = {
    "loss": ("Loss", "nats per token"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "learning_rate": ("Learning rate", ""),
}
PROBES = {"rms": "Activation RMS", "mean_over_rms": "|Mean| / RMS", "grad_norm": "Gradient norm"}
MAX_PANELS = 24
SERIES_POINTS = 200


def colour(index: int) -> str:
    return f"C{index}"


@contextmanager
def figure(
    path: Path, width: float = 7.5, height: float = 4.2, *, with_svg: bool = False
) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive|constrained_lay")
        canvas = Figure((width, height), dpi=130, layout="constrained")
        yield canvas
        picture = io.BytesIO()
        canvas.savefig(picture, format="png", metadata=METADATA)
        if with_svg:
            drawing = io.StringIO()
            canvas.savefig(drawing, format="svg", metadata={"Date": None})
            files.write_whole(path.with_suffix(".svg"), sealed(drawing.getvalue()))
    files.write_whole(path, picture.getvalue())


@contextmanager
def chart(path: Path, title: str, x: str, y: str, *, with_svg: bool = False) -> Iterator[Axes]:
    """Label a line with `gid=`, because matplotlib drops a `label=` that starts with "_"."""
    with figure(path, with_svg=with_svg) as canvas:
        axes = canvas.add_subplot(title=title, xlabel=x, ylabel=y)
        yield axes
        lines = [line for line in axes.lines if line.get_gid()]
        labels = [printable(str(line.get_gid())) for line in lines]
        for line in lines:
            line.set_gid("")
        if len(lines) > 4:
            canvas.legend(lines, labels, loc="outside right center")
        elif lines:
            axes.legend(lines, labels)


def log_scale_if_needed(axes: Axes, values: Sequence[float] | NDArray[Any]) -> None:
    """Use a log scale when the values span more than a factor of 20."""
    shown = [value for value in values if 0 < value < np.inf]
    if shown and max(shown) > 20 * min(shown):
        axes.set_yscale("log")
        few_decades = max(shown) < 1e3 * min(shown)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if few_decades else (1,)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def draw_run(folder: Path, history: list[StepMetrics], run: RunReport) -> dict[str, str]:
    """Draw a run's charts, and return their titles by file name."""
    for key in METRICS:
        draw_metric(folder / f"{key}.png", key, history, run, run.diverged_at)
    titles = {f"{key}.png": title for key, (title, _) in METRICS.items()}
    probed = {metrics.step: metrics.probes for metrics in history if metrics.probes}
    if probed:
        draw_probes(folder / "probes.png", probed)
        titles["probes.png"] = "Probes"
    series: dict[str, dict[int, Any]] = defaultdict(dict)
    for metrics in history:
        for name, value in (metrics.added_losses or {}).items():
            series[f"{name} (added to the loss)"][metrics.step] = value
        for name, logged in (metrics.part_metrics or {}).items():
            series[name][metrics.step] = logged
    if series:
        draw_series(folder / "parts.png", dict(list(series.items())[:MAX_PANELS]))
        titles["parts.png"] = "What the parts logged"
    return titles


def draw_series(path: Path, series: dict[str, dict[int, Any]]) -> None:
    columns = min(len(series), 3)
    rows = math.ceil(len(series) / columns)
    with figure(path, 1 + 3.6 * columns, 0.4 + 2.8 * rows) as canvas:
        for number, (name, values) in enumerate(series.items(), 1):
            axes = canvas.add_subplot(rows, columns, number, title=name, xlabel="step")
            # A vector gets a line for each element. Averaging over steps keeps the lines readable.
            width = max(np.size(value) for value in values.values())
            points = [[step, *np.ravel(v)] for step, v in values.items() if np.size(v) == width]
            groups = np.array_split(points, min(len(points), SERIES_POINTS))
            means = np.array([group.mean(0) for group in groups])
            axes.plot(means[:, 0], means[:, 1:], marker="." if len(means) < 30 else "", lw=0.9)
            if width > 1 and means[:, 1:].min() >= 0:
                axes.set_ylim(bottom=0)


def draw_probes(path: Path, probed: dict[int, list[LayerProbe]]) -> None:
    layers = list(zip(*probed.values()))
    shades = ScalarMappable(
        Normalize(0.5, len(layers) + 0.5), colormaps["viridis"].resampled(len(layers))
    )
    with figure(path, 11, 3.6) as canvas:
        panels = canvas.subplots(1, len(PROBES), sharex=True)
        for axes, (key, title) in zip(panels, PROBES.items()):
            values = np.array([[getattr(probe, key) for probe in layer] for layer in layers])
            for number, line in enumerate(values, 1):
                axes.plot(list(probed), line, ".-", ms=2, lw=1, c=shades.to_rgba(np.array(number)))
            axes.set(title=title, xlabel="step")
            log_scale_if_needed(axes, values.flatten())
        canvas.colorbar(shades, ax=panels, label="block", ticks=MaxNLocator(integer=True))


def draw_metric(
    path: Path,
    key: str,
    history: list[StepMetrics],
    run: RunRecord,
    diverged_at: int | None = None,
) -> None:
    title, unit = METRICS[key]
    with chart(path, title, "step", unit) as axes:
        if run.origin:
            axes.set_title(printable(run.origin), loc="right", size="small")
        if run.start and run.start.is_branch:
            axes.axvline(run.start.step or 0, c="0.5", ls=":", gid="branch")
        steps = [metrics.step for metrics in history]
        values = [getattr(metrics, key) for metrics in history]
        marker = "." if len(steps) < 30 else ""
        lines = {"training" if key == "loss" else "": values}
        if key == "learning_rate" and history[-1].learning_rates:
            rates = [metrics.learning_rates or {} for metrics in history]
            lines = {group: [step.get(group, np.nan) for step in rates] for group in rates[-1]}
            log_scale_if_needed(axes, [np.nanmax(line) for line in lines.values()])
        for label, line in lines.items():
            axes.plot(steps, line, marker=marker, lw=0.9, gid=label)
        measured = [(m.step, m.val_loss) for m in history if m.val_loss is not None]
        if key == "loss" and measured:
            axes.plot(*zip(*measured), "o-", ms=4, gid="validation")
        if key != "learning_rate":
            log_scale_if_needed(axes, values)
        skipped = [metrics.step for metrics in history if metrics.skipped]
        if skipped:
            top_edge = axes.get_xaxis_transform()
            ones = [1] * len(skipped)
            axes.plot(skipped, ones, "|", c="0.3", transform=top_edge, gid="skipped step")
        if diverged_at:
            axes.axvline(diverged_at, c="C3", ls="--", gid=f"diverged at step {diverged_at:,}")
