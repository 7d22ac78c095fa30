"""Write and run a study of tiny.yaml, and read what it found."""

import json
from pathlib import Path

from support.processes import gptlab
from support.runs import report, strict_json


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
