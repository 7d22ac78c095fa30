"""A study's results as tables, for the terminal, the report and a spreadsheet."""

import csv
import io
from typing import Any, NamedTuple

from gpt.study.results import ArmResult, Ratio, RungResult, StudyResult
from gpt.study.statistics import MAX_SEEDS
from gpt.study.trials import join_names

Table = list[list[str]]


class Section(NamedTuple):
    title: str
    table: Table
    notes: list[str]


def verdict_sections(result: StudyResult, title: str = "") -> list[Section]:
    sections = [
        Section(join_names(title, name), _verdicts(rung, result.baseline), _notes(rung))
        for name, rung in result.all_rungs.items()
    ]
    if result.trends:
        rows = [
            [name, *(_in_brief(rung.arms[name]) for rung in result.rungs.values()), trend]
            for name, trend in result.trends.items()
        ]
        heading = join_names(title, "As compute grows")
        sections.append(Section(heading, [["Arm", *result.rungs, "Trend"], *rows], []))
    return sections


def definitions(rung: RungResult, baseline: str) -> Table:
    rows = [["Arm", "Parameters", "Tokens", f"Differs from {baseline} in"]]
    for name, arm in rung.arms.items():
        own = "" if name == baseline else settings_text(arm.settings) or "nothing"
        rows.append([name, f"{arm.parameters:,}", f"{arm.tokens:,}", own])
    return rows


def grid_table(rung: RungResult) -> Table:
    rows = [["Arm", "Settings", "Validation loss", "Chosen"]]
    for name, arm in rung.arms.items():
        for point in arm.grid:
            loss = _loss(point.val_loss, {run.status for run in point.runs})
            rows.append([name, settings_text(point.settings), loss, "yes" if point.chosen else ""])
    return rows


def runs_table(rung: RungResult) -> Table:
    return [["Arm", "Seed", "Test loss", "Folder"]] + [
        [name, str(run.seed), _loss(run.test_loss, {run.status}), run.folder]
        for name, arm in rung.arms.items()
        for run in arm.runs
    ]


def runs_csv(result: StudyResult) -> str:
    rows: list[dict[str, Any]] = []
    for rung_name, rung in result.all_rungs.items():
        for name, arm in rung.arms.items():
            chosen = next((point.settings for point in arm.grid if point.chosen), {})
            groups = [("test", chosen, arm.runs)]
            groups += [("tuning", point.settings, point.runs) for point in arm.grid]
            for purpose, settings, runs in groups:
                own = {"rung": rung_name, "arm": name, "purpose": purpose}
                rows += [own | {"tuned": settings_text(settings)} | dict(run) for run in runs]
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _no_formula(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def settings_text(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def _no_formula(value: Any) -> Any:
    """Quote text that a spreadsheet would take for a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _verdicts(rung: RungResult, baseline: str) -> Table:
    header = ["Arm", "Seeds", "Test loss", "Difference", "95% interval", "p", "Verdict"]
    rows = [[*header, "Speed", "Time"]]
    for name, arm in rung.arms.items():
        rows.append(
            [
                name,
                str(sum(run.is_finished for run in arm.runs)),
                "" if arm.mean is None else f"{arm.mean:.4f}",
                _signed(arm.difference),
                " to ".join(map(_signed, arm.interval or ())),
                "" if arm.p_value is None else f"{arm.p_value:.2g}",
                (arm.verdict or "baseline") if name == baseline else _verdict(arm),
                _ratio(arm.speed),
                _ratio(arm.time),
            ]
        )
    # With equal budgets, time is only the inverse of speed.
    timed = [(a.speed.value, a.time.value) for a in rung.arms.values() if a.speed and a.time]
    return rows if any(abs(s * t - 1) > 1e-6 for s, t in timed) else [row[:-1] for row in rows]


def _notes(rung: RungResult) -> list[str]:
    lines = [f"{name}: {note}." for name, arm in rung.arms.items() for note in arm.notes]
    for name, arm in rung.arms.items():
        lines += [f"{name}: chose {settings_text(p.settings)}." for p in arm.grid if p.chosen]
    return lines


def _verdict(arm: ArmResult) -> str:
    if arm.verdict != "undecided" or arm.p_value is None or (arm.notes and not arm.seeds_needed):
        return arm.verdict or ""
    needed = f"about {arm.seeds_needed}" if arm.seeds_needed else f"over {MAX_SEEDS:,}"
    return f"undecided ({needed} seeds)"


def _in_brief(arm: ArmResult) -> str:
    return join_names(_signed(arm.difference), arm.verdict)


def _signed(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:+.4f}" if abs(value) >= 5e-5 or value == 0 else f"{value:+.0e}"


def _ratio(ratio: Ratio | None) -> str:
    return "{:.2f}× ({:.2f}–{:.2f})".format(ratio.value, *ratio.interval) if ratio else ""


def _loss(loss: float | None, statuses: set[str]) -> str:
    return ", ".join(sorted(statuses - {"completed"})) if loss is None else f"{loss:.4f}"
