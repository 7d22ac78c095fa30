"""`gptlab report`: runs and the arms of studies in one table, and their curves overlaid."""

import os
import statistics
from pathlib import Path

from gpt import files
from gpt.console import duration
from gpt.errors import UserError
from gpt.records import markdown
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.study.curves import CURVE_TITLES, draw_curves
from gpt.study.results import read_result
from gpt.study.tables import Section, verdict_sections
from gpt.study.write_up import SIGNATURE, check_page, pictures_block, section_block

Rows = dict[str, list[RunReport]]
"""One run, or the seeds of an arm."""


def compare(paths: list[Path], out: Path) -> list[Section]:
    """Write report.md and its pictures, and return its tables."""
    check_page(out, list(CURVE_TITLES))
    if read_result(out):
        raise UserError(f"{out} holds a study's report. Choose another --out.")
    resolved = list(dict.fromkeys(path.resolve() for path in paths))
    common = os.path.commonpath([path.parent for path in resolved])
    groups: dict[str, list[RunFolder]] = {}
    verdicts: list[Section] = []
    for path in resolved:
        name = str(path.relative_to(common))
        if not (study := read_result(path)):
            groups[name] = [RunFolder(path)]
            continue
        verdicts += verdict_sections(study, name)
        for rung_name, rung in study.all_rungs.items():
            for arm_name, arm in rung.arms.items():
                label = ", ".join(filter(None, [name, rung_name, arm_name]))
                groups[label] = [RunFolder(path / r.folder) for r in arm.runs if r.is_finished]

    rows = {name: list(map(_report, folders)) for name, folders in groups.items() if folders}
    sections = [_table(rows), *verdicts]
    out.mkdir(parents=True, exist_ok=True)
    pictures = draw_curves(
        out, {n: [f.metrics() for f in folders] for n, folders in groups.items()}
    )
    blocks = [*map(section_block, sections), pictures_block(pictures)]
    page = markdown.page("# Runs side by side", *blocks, SIGNATURE)
    files.write_whole(out / "report.md", markdown.sealed(page))
    return sections


def _report(folder: RunFolder) -> RunReport:
    if (report := folder.report()) is None:
        raise UserError(
            f"{folder.path} has no report.json or study.json. Name a run's or a whole study's "
            "folder. If a study has lost this run, run the study again."
        )
    return report


def _test_loss(reports: list[RunReport]) -> float | None:
    losses = [report.test_loss for report in reports if report.test_loss is not None]
    return statistics.fmean(losses) if len(losses) == len(reports) else None


def _table(rows: Rows) -> Section:
    tests: list[RunReport] = []  # the first run on each
    for first, *others in rows.values():
        if _test_loss([first, *others]) is not None and not any(map(first.has_test_of, tests)):
            tests.append(first)
    names = list(rows)
    if len(tests) > 1:
        remark = "Not ranked: only runs with the same test number had the same tokens and context."
    else:
        names.sort(key=lambda name: (_test_loss(rows[name]) is None, _test_loss(rows[name])))
        remark = "Lowest test loss first. Only a study's verdict tells an effect from seed noise."
    header = ["Run", "Status", "Tokens", "Time", "Tokens/s", "Test loss", "Hardware"]
    return Section("", [header, *([name, *_cells(rows[name], tests)] for name in names)], [remark])


def _cells(reports: list[RunReport], tests: list[RunReport]) -> list[str]:
    """For an arm, the means over its seeds."""
    shown = next((report for report in reports if report.status != "completed"), reports[0])
    facts, loss = shown.summary(), _test_loss(reports)
    status = facts["Status"] + (", worse than guessing" if "Warning" in facts else "")
    status += f", {len(reports)} seeds" if len(reports) > 1 else ""
    test = "" if loss is None else f"{loss:.6f}"
    if test and len(tests) > 1:
        test += f" (test {[*map(shown.has_test_of, tests)].index(True) + 1})"
    seconds, tokens = sum(r.train_seconds for r in reports), sum(r.tokens for r in reports)
    speed = [duration(seconds / len(reports)), f"{tokens / seconds:,.0f}" if seconds else ""]
    return [status, facts["Tokens"], *speed, test, facts["Hardware"]]
