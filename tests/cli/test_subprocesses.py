"""The processes that gptlab starts, in a folder whose files are named like modules."""

import os
import sys
from pathlib import Path

import pytest
from support.processes import ROOT, Command
from support.studies import losses, study, write

from gpt import subprocesses


@pytest.fixture
def look_alikes():
    for name in ("gpt", "torch", "random", "signal", "multiprocessing"):
        Path(f"{name}.py").write_text("open('imported', 'w')\nraise SystemExit")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_studys_runs_import_none_of_them(ranks, look_alikes):
    write("{a: {}}", "[1]", "set: {train.microbatch_size: 4}")
    study("--nproc-per-node", ranks).ok()
    assert losses("a")[0] < 5
    assert not Path("imported").exists()


@pytest.mark.slow
def test_a_benchmarks_processes_import_none_of_them(look_alikes):
    script = "from gpt.cli import main; main()"
    Command(sys.executable, "-P", "-c", script, "bench", "tiny.yaml", "--seconds=0.1").wait().ok()
    assert not Path("imported").exists()


def test_a_child_gets_this_gptlab_even_if_it_would_find_another(look_alikes, monkeypatch):
    Path("other/gpt").mkdir(parents=True)
    Path("other/gpt/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(Path("other").absolute()))
    environment = subprocesses.environment_for_gptlab()
    child = Command(sys.executable, "-c", "import gpt; print(gpt.__file__)", env=environment)
    assert child.wait().ok().out.strip() == str(ROOT / "gpt/__init__.py")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("exit 0", "status 0"), ("kill -KILL $$", "killed"), ("kill -USR1 $$", "by signal")],
)
def test_a_run_that_ends_without_a_word_is_given_a_cause(ending, cause, monkeypatch):
    Path("python").write_text(f"#!/bin/sh\n{ending}\n")
    Path("python").chmod(0o755)
    monkeypatch.setattr("gpt.study.launch.environment_for_gptlab", os.environ.copy)
    monkeypatch.setattr(sys, "executable", str(Path("python").absolute()))
    write("{a: {}}", "[1]")
    assert cause in study().ok(1).err
    assert cause in Path("out/runs/a/seed-1.log").read_text()
