"""A study's results for people: its tables, its pictures and report.md."""

from pathlib import Path

from gpt import files
from gpt.records import markdown
from gpt.records.charts import colour, figure
from gpt.records.comparison import SIGNATURE, Curves, draw_curves
from gpt.records.run_folder import RunFolder
from gpt.study.results import ArmResult, Ratio, StudyResult
from gpt.study.statistics import MAX_SEEDS

DIFFERENCES_FILE = "differences.png"

Table = list[list[str]]


def verdict_table(result: StudyResult) -> Table:
    rows = [["Arm", "Test loss", "Difference", "95% interval", "p", "Verdict", "Speed", "Time"]]
    for name, arm in result.arms.items():
        rows.append(
            [
                name,
                "" if arm.mean is None else f"{arm.mean:.4f}",
                "" if arm.difference is None else _signed(arm.difference),
                " to ".join(map(_signed, arm.interval or ())),
                "" if arm.p_value is None else f"{arm.p_value:.2g}",
                arm.verdict or "baseline" if name == result.baseline else _verdict(arm),
                _ratio(arm.speed),
                _ratio(arm.time),
            ]
        )
    # With equal budgets, time is only the inverse of speed.
    timed = [(a.speed.value, a.time.value) for a in result.arms.values() if a.speed and a.time]
    return rows if any(abs(s * t - 1) > 1e-6 for s, t in timed) else [row[:-1] for row in rows]


def notes(result: StudyResult) -> list[str]:
    lines = [f"{name}: {note}." for name, arm in result.arms.items() for note in arm.notes]
    for name, arm in result.arms.items():
        lines += [f"{name}: chose {_settings(p.settings)}." for p in arm.grid if p.chosen]
    return lines


def write_up(result: StudyResult, out: Path) -> None:
    curves: Curves = {
        name: [RunFolder(out / r.folder).metrics() for r in arm.runs if r.is_finished]
        for name, arm in result.arms.items()
    }
    pictures = _draw_differences(out, result) | draw_curves(out, curves)
    header, *rows = verdict_table(result)
    grid = [
        [name, _settings(point.settings), _loss(point.val_loss, {r.status for r in point.runs})]
        for name, arm in result.arms.items()
        for point in arm.grid
    ]
    runs = [
        [name, str(run.seed), _loss(run.test_loss, {run.status}), run.folder]
        for name, arm in result.arms.items()
        for run in arm.runs
    ]
    page = markdown.page(
        f"# {markdown.text(result.name)}",
        markdown.table(header, rows),
        "\n".join(f"- {markdown.text(note)}" for note in notes(result)),
        "A difference is the arm's test loss minus the baseline's, paired by seed, so lower is "
        f"better. p is Holm-corrected. Equivalent means an interval within ±{result.margin}. "
        "Speed is tokens/s over the baseline's, from pairs run alike, with its 95% interval.",
        *(f"![{title}]({file})" for file, title in pictures.items()),
        "## Grid\n\n" + markdown.table(["Arm", "Settings", "Validation loss"], grid)
        if grid
        else "",
        "## Runs\n\n" + markdown.table(["Arm", "Seed", "Test loss", "Folder"], runs),
        SIGNATURE,
    )
    files.write_whole(out / "report.md", markdown.sealed(page))
    files.write_whole(out / "study.json", result.model_dump_json(indent=2) + "\n")


def _draw_differences(out: Path, result: StudyResult) -> dict[str, str]:
    baseline = {run.seed: run.test_loss for run in result.arms[result.baseline].runs}
    names = [name for name in result.arms if name != result.baseline]
    if not names:
        return {}
    with figure(out / DIFFERENCES_FILE, height=1.5 + 0.4 * len(names)) as canvas:
        axes = canvas.add_subplot(
            title="Each seed, and the mean with its 95% interval",
            xlabel=f"test loss minus that of {result.baseline} (shaded: ±{result.margin})",
        )
        axes.axvspan(-result.margin, result.margin, color="0.9", lw=0)
        axes.axvline(0, c="0.4", lw=0.8)
        for row, name in enumerate(names):
            arm, shade = result.arms[name], colour(list(result.arms).index(name))
            pairs = [(run.test_loss, baseline[run.seed]) for run in arm.runs]
            points = [a - b for a, b in pairs if a is not None and b is not None]
            if arm.difference is not None:
                axes.plot(points, [row + 0.22] * len(points), ".", c=shade, alpha=0.6)
                axes.plot(arm.difference, row, "D", c=shade, ms=5)
            if arm.interval:
                axes.plot(arm.interval, [row, row], c=shade, lw=2)
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.grid(False, axis="y")
        verdicts = axes.secondary_yaxis("right")
        verdicts.set_yticks(range(len(names)), [result.arms[n].verdict or "" for n in names])
        verdicts.tick_params(length=0)
    return {DIFFERENCES_FILE: "Differences in test loss"}


def _verdict(arm: ArmResult) -> str:
    if arm.verdict != "undecided" or arm.notes:
        return arm.verdict or ""
    needed = f"about {arm.seeds_needed}" if arm.seeds_needed else f"over {MAX_SEEDS:,}"
    return f"undecided ({needed} seeds)"


def _signed(value: float) -> str:
    return f"{value:+.4f}" if abs(value) >= 5e-5 or value == 0 else f"{value:+.0e}"


def _ratio(ratio: Ratio | None) -> str:
    return "{:.2f}× ({:.2f}–{:.2f})".format(ratio.value, *ratio.interval) if ratio else ""


def _settings(settings: dict[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def _loss(loss: float | None, statuses: set[str]) -> str:
    return ", ".join(sorted(statuses - {"completed"})) if loss is None else f"{loss:.4f}"
