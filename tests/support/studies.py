"""Write and run a study of tiny.yaml, and read what it found."""

import json
from pathlib import Path

import pytest

from support.processes import draw_nothing, gptlab
from support.runs import report, strict_json


@pytest.fixture(autouse=True)
def skip_pictures(monkeypatch):
    """In a test file that imports this, studies draw no pictures, which saves seconds each."""
    for draw in ("draw_curves", "draw_differences", "draw_ladder"):
        monkeypatch.setattr(f"gpt.study.write_up.{draw}", draw_nothing)


def write(arms="{a: {}, b: {model.norm_type: pytorch_rmsnorm}}", seeds="[1, 2, 3]", more=""):
    Path("s.yaml").write_text(f"base: tiny\nseeds: {seeds}\nbaseline: a\narms: {arms}\n{more}")


def study(*options):
    return gptlab("study", "s", "datasets", "--out", "out", *options)


def arms():
    return strict_json(Path("out/study.json").read_text())["arms"]


def losses(arm):
    return [run["test_loss"] for run in arms()[arm]["runs"]]


def edit_report(run, **changes):
    Path(run, "report.json").write_text(json.dumps(report(run) | changes))
