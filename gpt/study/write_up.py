"""A study's files for people: report.md, its pictures, and runs.csv."""

import hashlib
import os
from pathlib import Path

import yaml

from gpt import files
from gpt.records import markdown
from gpt.records.pictures import foreign_pictures
from gpt.records.run_folder import RunFolder
from gpt.study import tables
from gpt.study.charts import DIFFERENCES_FILE, LADDER_FILE, draw_differences, draw_ladder
from gpt.study.curves import CURVE_TITLES, draw_curves, history_with_parents
from gpt.study.design import Study
from gpt.study.results import RESULT_FILE, RungResult, StudyResult, read_result
from gpt.study.tables import Section, Table
from gpt.study.trials import rung_folder

SIGNATURE = "<!-- Written by gptlab, and replaced when the same command runs again. -->"
CSV_FILE = "runs.csv"


def check_page(out: Path, pictures: list[str]) -> None:
    """Refuse a folder in which the page or a picture would overwrite the user's own file."""
    page = out / "report.md"
    text = markdown.read_if_ours(page, SIGNATURE)
    foreign = [page] if os.path.lexists(page) and not text else []
    drawings = [str(Path(name).with_suffix(".svg")) for name in pictures]
    foreign += foreign_pictures(out, [*pictures, *drawings], text or "")
    files.refuse_foreign(foreign, "choose another --out")


def check_output(study: Study) -> None:
    files.check_can_make(study.out)
    names = (DIFFERENCES_FILE, *CURVE_TITLES)
    pictures = [str(rung_folder(rung) / name) for rung in study.rungs for name in names]
    check_page(study.out, [*pictures, LADDER_FILE] if study.file.ladder else pictures)
    earlier = read_result(study.out)
    table = study.out / CSV_FILE
    foreign = [] if earlier else [study.out / RESULT_FILE]
    if not (earlier and table.is_file() and files.checksum(table) == earlier.csv_sha256):
        foreign.append(table)
    files.refuse_foreign(filter(os.path.lexists, foreign), "choose another --out")


def write_up(result: StudyResult, out: Path) -> None:
    sections = tables.verdict_sections(result)
    blocks = [f"# {markdown.text(result.name)}"]
    if result.trends:
        blocks += [section_block(sections.pop()), pictures_block(draw_ladder(out, result))]
    for section, (name, rung) in zip(sections, result.all_rungs.items()):
        blocks += [section_block(section), *_rung_blocks(name, rung, result, out)]
    page = markdown.page(*blocks, "## Method", _method(result), SIGNATURE)
    _remove_stale_pictures(out, page)
    files.write_whole(out / "report.md", markdown.sealed(page))

    # In this order, any runs.csv on disk has the checksum that study.json gives for it.
    table = tables.runs_csv(result)
    result.csv_sha256 = hashlib.sha256(table.encode()).hexdigest()
    (out / CSV_FILE).unlink(missing_ok=True)
    files.write_whole(out / RESULT_FILE, result.model_dump_json(indent=2) + "\n")
    files.write_whole(out / CSV_FILE, table)


def _remove_stale_pictures(out: Path, page: str) -> None:
    """Delete our pictures that the old page shows and the new one does not."""
    old = markdown.read_if_ours(out / "report.md", SIGNATURE) or ""
    stale = markdown.pictures(old).keys() - markdown.pictures(page).keys()
    names = [str(Path(name).with_suffix(kind)) for name in stale for kind in (".png", ".svg")]
    for path in {out / name for name in names} - {*foreign_pictures(out, names, old)}:
        path.unlink(missing_ok=True)


def section_block(section: Section) -> str:
    title = f"## {markdown.text(section.title)}" if section.title else ""
    return markdown.page(title, _table(section.table), _bullets(section.notes)).rstrip()


def pictures_block(titles: dict[str, str], folder: Path = Path()) -> str:
    return "\n\n".join(f"![{title}]({folder / file})" for file, title in titles.items())


def _rung_blocks(name: str, rung: RungResult, result: StudyResult, out: Path) -> list[str]:
    curves = {
        arm: [history_with_parents(RunFolder(out / r.folder)) for r in found.runs if r.is_finished]
        for arm, found in rung.arms.items()
    }
    home = out / rung_folder(name)
    home.mkdir(parents=True, exist_ok=True)
    pictures = draw_differences(home, rung, result) | draw_curves(home, curves)
    level = "###" if name else "##"
    grid = tables.grid_table(rung)
    settings = yaml.safe_dump(
        rung.arms[result.baseline].settings, sort_keys=False, allow_unicode=True
    )
    return [
        pictures_block(pictures, rung_folder(name)),
        f"{level} What was compared",
        _table([["", result.baseline], *map(list, rung.setup.items())]),
        _table(tables.definitions(rung, result.baseline)),
        _side_effects(rung),
        f"{markdown.text(result.baseline)} differs from gptlab's defaults in:",
        markdown.code(settings, "yaml"),
        f"{level} Grid\n\n{_table(grid)}" if grid[1:] else "",
        f"{level} Runs\n\n{_table(tables.runs_table(rung))}",
    ]


def _side_effects(rung: RungResult) -> str:
    effects = [
        f"{name}: {effect}." for name, arm in rung.arms.items() for effect in arm.side_effects
    ]
    return f"Replacing a part also changed this:\n\n{_bullets(effects)}" if effects else ""


def _method(result: StudyResult) -> str:
    sentences = [
        "A difference is the arm's test loss minus the baseline's, paired by seed, so lower is "
        "better. p is Holm-corrected over the arms, and the intervals are not. Equivalent means an "
        f"interval within ±{result.margin}."
    ]
    if result.seeds["min"] < result.seeds["max"]:
        sentences.append(
            "Each arm got from {min} to {max} seeds, until it had a verdict. The intervals and p "
            "allow for that, by Wang and Tsiatis's group sequential test.".format(**result.seeds)
        )
    if result.grid_points:
        sentences.append("Grid points were chosen by validation loss, on seeds of their own.")
    sentences.append(
        "Speed is tokens/s over the baseline's, with its 95% interval. It counts only pairs that "
        "ran under the same conditions. "
        f"Each picture is also there as SVG, and every run is in [{CSV_FILE}]({CSV_FILE})."
    )
    return " ".join(sentences)


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {markdown.text(item)}" for item in items)


def _table(rows: Table) -> str:
    return markdown.table(rows[0], rows[1:])
