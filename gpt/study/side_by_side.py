"""`gptlab report`: runs, the arms of studies and other models in one table, with their curves."""

import os
import statistics
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpt import files
from gpt.console import duration
from gpt.errors import UserError
from gpt.inference.loading import load_model
from gpt.records import markdown
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.records.scores import Score
from gpt.study import external_models as external_models
from gpt.study.curves import CURVE_TITLES, counted_history, draw_curves
from gpt.study.results import read_result
from gpt.study.tables import Section, verdict_sections
from gpt.study.write_up import SIGNATURE, check_page, pictures_block, section_block

HEADER = ["Run", "Status", "Tokens", "Time", "Tokens/s", "Test loss", "Hardware", "Parent"]


class Row(NamedTuple):
    name: str
    cells: dict[str, str]
    loss: float | None
    test: RunReport | None
    """A run that had the same test."""
    scores: list[Score]


def compare(paths: list[Path], out: Path, datasets: Path, trust_code: bool) -> list[Section]:
    """Write report.md and its pictures, and return its tables."""
    check_page(out, list(CURVE_TITLES))
    if read_result(out):
        raise UserError(f"{out} holds a study's report. Choose another --out.")
    models = list(dict.fromkeys(filter(external_models.is_model, paths)))
    groups, verdicts = _gather([path for path in paths if path not in models])
    reports = {name: list(map(_report, folders)) for name, folders in groups.items() if folders}
    rows = [_run_row(name, found) for name, found in reports.items()]
    like = next((row.test for row in rows if row.loss is not None), None)
    for path in models:
        name = _name(path, models, Path())
        found = external_models.measure(
            name, load_model(path, trust_code=trust_code), like, datasets
        )
        cells = {"Status": "model", "Tokens": f"{found.tokens:,}" if found.tokens else ""}
        rows.append(Row(name, cells, found.test_loss, like, found.scores))

    sections = [_table(rows), *verdicts]
    out.mkdir(parents=True, exist_ok=True)
    curves = {
        ", ".join(filter(None, [name, _parent(found)])): list(map(counted_history, groups[name]))
        for name, found in reports.items()
    }
    blocks = [*map(section_block, sections), pictures_block(draw_curves(out, curves))]
    page = markdown.page("# Runs side by side", *blocks, SIGNATURE)
    files.write_whole(out / "report.md", markdown.sealed(page))
    return sections


def _gather(paths: list[Path]) -> tuple[dict[str, list[RunFolder]], list[Section]]:
    """For each row one run or the seeds of an arm, and the studies' verdicts."""
    resolved = list(dict.fromkeys(path.resolve() for path in paths))
    inside = [path.parent for path in resolved if path.parent.is_relative_to(Path.cwd())]
    common = Path(os.path.commonpath(inside or [Path.cwd()]))
    groups: dict[str, list[RunFolder]] = {}
    verdicts: list[Section] = []
    for path in resolved:
        name = _name(path, resolved, common)
        study = None if files.is_locked(path / ".lock") else read_result(path)
        if not study:  # of a study that is going on, each run that has begun
            found = (
                p for top in ("runs", "rungs") for p in path.glob(f"{top}/**/seed-*/config.yaml")
            )
            begun = [p.parent for p in sorted(found) if RunFolder(p.parent).latest_report()]
            for run in begun or [path]:
                groups[str(name / run.relative_to(path))] = [RunFolder(run)]
            continue
        verdicts += verdict_sections(study, name)
        for rung_name, rung in study.all_rungs.items():
            for arm_name, arm in rung.arms.items():
                label = ", ".join(filter(None, [name, rung_name, arm_name]))
                groups[label] = [RunFolder(path / r.folder) for r in arm.runs if r.is_finished]
    return groups, verdicts


def _name(path: Path, paths: list[Path], home: Path) -> str:
    """Its path from `home`. Of one that lies elsewhere, only what tells it from the others."""
    if path.is_absolute() == home.is_absolute() and ".." not in path.parts:
        with suppress(ValueError):
            return str(path.relative_to(home))
    others = [other for other in paths if other != path]
    for count in range(1, len(path.parts)):
        end = path.parts[-count:]
        if all(other.parts[-count:] != end for other in others):
            return str(Path(*end))
    return path.name


def _report(folder: RunFolder) -> RunReport:
    if (report := folder.latest_report()) is None:
        raise UserError(
            f"{folder.path} has no report.json or study.json, and no run has begun there. Name a "
            "run, a whole study or a model. If a study has lost this run, run the study again."
        )
    return report


def _parent(reports: list[RunReport]) -> str | None:
    start = reports[0].start
    return f"from {start.name}" if len(reports) == 1 and start and start.name else None


def _run_row(name: str, reports: list[RunReport]) -> Row:
    """For an arm, the means over its seeds."""
    shown = next((report for report in reports if report.status != "completed"), reports[0])
    facts, is_one = shown.summary(), len(reports) == 1
    status = facts["Status"] + (", worse than guessing" if "Warning" in facts else "")
    if shown.status in ("running", "cut off"):
        status += f", step {facts['Steps']}"
    seconds, tokens = sum(r.train_seconds for r in reports), sum(r.tokens for r in reports)
    cells = {
        "Status": status if is_one else f"{status}, {len(reports)} seeds",
        "Tokens": f"{shown.total_tokens:,}",
        "Time": duration(seconds / len(reports)),
        "Tokens/s": f"{tokens / seconds:,.0f}" if seconds else "",
        "Hardware": facts["Hardware"],
        "Parent": (shown.origin or "") if is_one or shown.tokens_before else "",
    }
    losses = [report.test_loss for report in reports if report.test_loss is not None]
    loss = statistics.fmean(losses) if len(losses) == len(reports) else None
    return Row(name, cells, loss, shown, shown.benchmarks if is_one else [])


def _table(rows: list[Row]) -> Section:
    tests: list[RunReport] = []  # the first run on each
    for row in rows:
        if row.test and row.loss is not None and not any(map(row.test.has_test_of, tests)):
            tests.append(row.test)
    if len(tests) > 1:
        remark = "Not ranked: only runs with the same test number had the same tokens and context."
    else:
        rows = sorted(rows, key=lambda row: (row.loss is None, row.loss))
        remark = "Lowest test loss first. Only a study's verdict tells an effect from seed noise."
    table, versions = [], defaultdict[str, list[str]](list)
    for name, cells, loss, test, scores in rows:
        for score in scores:  # other questions under one name get a column of their own
            if score.questions not in (known := versions[score.label]):
                known.append(score.questions)
            number = known.index(score.questions)
            cells[f"{score.label} (version {number + 1})" if number else score.label] = score.figure
        shown = "" if loss is None else f"{loss:.6f}"
        if test and shown and len(tests) > 1:
            shown += f" (test {[*map(test.has_test_of, tests)].index(True) + 1})"
        table.append(cells | {"Run": name, "Test loss": shown})
    used = dict.fromkeys(title for cells in table for title, cell in cells.items() if cell)
    header = [
        title for title in dict.fromkeys([*HEADER, *used]) if title in used or title in HEADER[:-1]
    ]
    return Section("", [header, *([cells.get(t, "") for t in header] for cells in table)], [remark])
