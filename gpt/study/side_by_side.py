"""`gptlab report`: runs, the arms of studies and other models in one table, with their curves."""

import os
import statistics
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpt import files
from gpt.console import duration, say
from gpt.errors import UserError
from gpt.inference.loading import load_model
from gpt.inference.measurements import MeasurementCache
from gpt.records import markdown
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.records.scores import Score
from gpt.study.curves import CURVE_TITLES, draw_curves, history_with_parents
from gpt.study.external_models import is_model, loss_on_test_of
from gpt.study.results import read_result
from gpt.study.tables import Section, verdict_sections
from gpt.study.trials import join_names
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
    models = list(dict.fromkeys(filter(is_model, paths)))
    groups, verdicts = _gather([path for path in paths if path not in models])
    reports = {name: list(map(_report, folders)) for name, folders in groups.items() if folders}
    rows = [_run_row(name, found) for name, found in reports.items()]
    like = next((row.test for row in rows if row.loss is not None), None)
    for path in models:
        cache = MeasurementCache(load_model(path, trust_code=trust_code))
        rows.append(_model_row(_name(path, models, Path()), cache, like, datasets))

    sections = [_table(rows), *verdicts]
    out.mkdir(parents=True, exist_ok=True)
    curves = {
        join_names(name, _parent(found)): list(map(history_with_parents, groups[name]))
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
        if not study:  # a single run, or a study that is still going
            for run in _begun_runs(path) or [path]:
                groups[str(name / run.relative_to(path))] = [RunFolder(run)]
            continue
        verdicts += verdict_sections(study, name)
        for rung_name, rung in study.all_rungs.items():
            for arm_name, arm in rung.arms.items():
                label = join_names(name, rung_name, arm_name)
                groups[label] = [RunFolder(path / r.folder) for r in arm.runs if r.is_finished]
    return groups, verdicts


def _begun_runs(study: Path) -> list[Path]:
    configs = [p for top in ("runs", "rungs") for p in study.glob(f"{top}/**/seed-*/config.yaml")]
    return [path.parent for path in sorted(configs) if RunFolder(path.parent).latest_report()]


def _name(path: Path, paths: list[Path], home: Path) -> str:
    """The path relative to `home`. For one outside it, the shortest ending that is unique."""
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
    report = folder.latest_report()
    if report is None:
        raise UserError(
            f"{folder.path} has no report.json or study.json, and no run has begun there. Name a "
            "run, a whole study or a model. If a study has lost this run, run the study again."
        )
    return report


def _parent(reports: list[RunReport]) -> str | None:
    start = reports[0].start
    return f"from {start.name}" if len(reports) == 1 and start and start.name else None


def _model_row(name: str, cache: MeasurementCache, like: RunReport | None, datasets: Path) -> Row:
    loss = None
    try:
        loss = loss_on_test_of(like, cache, datasets)
    except UserError as error:
        say(f"{name} gets no test loss. {error}")
    tokens = cache.loaded.run.total_tokens if cache.loaded.run else 0
    cells = {"Status": "model", "Tokens": f"{tokens:,}" if tokens else ""}
    return Row(name, cells, loss, like, cache.known_scores())


def _run_row(name: str, reports: list[RunReport]) -> Row:
    """For an arm, the means over its seeds."""
    shown = next((report for report in reports if report.status != "completed"), reports[0])
    facts = shown.summary()
    is_one = len(reports) == 1
    status = facts["Status"] + (", worse than guessing" if "Warning" in facts else "")
    if shown.status in ("running", "cut off"):
        status += f", step {facts['Steps']}"
    seconds = sum(report.train_seconds for report in reports)
    tokens = sum(report.tokens for report in reports)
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
    tests: list[RunReport] = []  # one run for each distinct test
    for row in rows:
        if row.test and row.loss is not None and not any(map(row.test.has_test_of, tests)):
            tests.append(row.test)
    if len(tests) > 1:
        note = "Not ranked: only runs with the same test number had the same tokens and context."
    else:
        rows = sorted(rows, key=lambda row: (row.loss is None, row.loss))
        note = "Lowest test loss first. Only a study's verdict tells an effect from seed noise."
    table = []
    versions: dict[str, list[str]] = defaultdict(list)
    for name, cells, loss, test, scores in rows:
        for score in scores:  # a benchmark whose questions have changed gets another column
            known = versions[score.label]
            if score.questions not in known:
                known.append(score.questions)
            number = known.index(score.questions)
            cells[f"{score.label} (version {number + 1})" if number else score.label] = score.figure
        shown = "" if loss is None else f"{loss:.6f}"
        if test and shown and len(tests) > 1:
            shown += f" (test {[*map(test.has_test_of, tests)].index(True) + 1})"
        table.append(cells | {"Run": name, "Test loss": shown})
    used = [title for cells in table for title, cell in cells.items() if cell]
    header = list(dict.fromkeys(HEADER + used))
    if "Parent" not in used:
        header.remove("Parent")
    return Section("", [header, *([cells.get(t, "") for t in header] for cells in table)], [note])
