"""A study's report, and `gptlab report`."""

import csv
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.processes import gptlab
from support.runs import report, strict_json, train
from support.studies import study, write


def test_a_report_has_its_pictures_and_an_arms_name_stays_text(started):
    write("{a: {}, '../../_$x^$|<b>': {}}", "[1]")
    study().ok()
    assert len(list(Path("out/runs").glob("*/seed-1/report.json"))) == 2
    assert r"| ../../\_\$x^\$\|\<b\> |" in Path("out/report.md").read_text()
    for picture in ("differences.png", "loss-by-tokens.png", "loss-by-time.png"):
        assert f"]({picture})" in Path("out/report.md").read_text()
        assert Path("out", picture).exists()


def test_report_ranks_runs_only_on_the_same_test():
    train("slow", train__learning_rate=1e-4).ok()
    train("fast").ok()
    train("far", data__test__start=2000).ok()
    ranked = gptlab("report", "slow", "fast").ok().out
    assert ranked.index("fast") < ranked.index("slow")
    assert f"{report('fast')['test_loss']:.6f}" in Path("comparison/report.md").read_text()
    mixed = gptlab("report", "slow", "fast", "far").ok().out
    assert mixed.index("slow") < mixed.index("fast") < mixed.index("Not ranked")
    gptlab("report", "slow", "datasets").refused("no report.json")
    gptlab("report", "slow", "--out", "fast").refused("overwritten")


LADDER = """
ladder:
  wide: {model.emb_dim: 48, train.learning_rate: [1e-3, 3e-2, 1]}
  narrow: {model.emb_dim: 16, train.tokens: 1280}
grid_seeds: 1
"""


@pytest.mark.slow
def test_a_ladder_repeats_the_study_and_its_report_can_be_published(started, workspace):
    data = f"set: {{data.dataset: {workspace}/datasets/tiny}}"
    write("{a: {}, '=1+1': {train.weight_decay: 30}}", more=data + LADDER)
    assert "As compute grows" in study().ok().out
    result = strict_json(Path("out/study.json").read_text())
    narrow, wide = result["rungs"].values()
    assert list(result["rungs"]) == ["narrow", "wide"]
    assert narrow["flops"] < wide["flops"]
    assert (len(narrow["arms"]["a"]["grid"]), result["arms"]) == (0, wide["arms"])
    assert set(result["trends"]) == {"=1+1"}

    page = Path("out/report.md").read_text()
    for fact in (
        "depth 2, width 48",
        "1,280 tokens",
        "train.weight_decay=30",
        "SHA-256",
        "torch",
    ):
        assert fact in page
    pictures = re.findall(r"!\[.*\]\((.*)\.png\)", page)
    assert len(pictures) == 9
    for name in pictures:
        assert ElementTree.parse(f"out/{name}.svg").getroot().tag.endswith("svg")
    with Path("out/runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(started)
    assert {row["arm"] for row in rows} == {"a", "'=1+1"}
    assert all(
        float(row["val_loss"]) == report(f"out/{row['folder']}")["val_loss"]
        for row in rows
        if row["val_loss"]
    )
    assert not any(
        str(workspace) in Path("out", n).read_text() for n in ("report.md", "study.json")
    )

    train("alone").ok()
    out = gptlab("report", "out", "alone").ok().out
    assert all(word in out for word in ("out, narrow, a", "3 seeds", "alone", "Trend"))
    assert f"{narrow['arms']['a']['mean']:.6f}" in out
    for name in ("runs.csv", "ladder.svg"):
        Path("out", name).write_text(Path("out", name).read_text().replace("1", "2"))
        study().refused(name)
        Path("out", name).unlink()
    write("{a: {}}", more=data + LADDER)
    study().ok()
    assert not [*Path("out").glob("ladder.*"), *Path("out").rglob("differences.*")]
