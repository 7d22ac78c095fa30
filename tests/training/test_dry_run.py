"""--dry-run: what is left to do, its time and cost, and what a study could find."""

import re
import statistics
from pathlib import Path

import pytest
from support.processes import gptlab
from support.runs import metrics, snapshot, train
from support.studies import losses, study, write

from gpt.config.shipped import STUDIES, shipped
from gpt.training.forecast import Machine
from gpt.training.rates import known_rates


def fields(result):
    return dict(re.split(r"\s{2,}", line, maxsplit=1) for line in result.ok().out.splitlines())


def numbers(text):
    return [float(n.replace(",", "")) for n in re.findall(r"\d[\d,]*\.?\d*", text)]


def test_a_full_size_run_is_priced_by_arithmetic_that_says_so(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    said = fields(gptlab("train", "8xa100m40-base", "nowhere", "--dry-run", "--price=2"))
    hours = 3.26e9 * 854_438_400 / (8 * 156e12) / 3600
    assert hours < numbers(said["Time"])[0] < 1.2 * hours
    assert numbers(said["Cost"])[0] == pytest.approx(16 * numbers(said["Time"])[0], 0.02)
    assert all(word in said["Time"] for word in ("arithmetic", "8 × A100 (assumed)"))
    assert all(word in said["Not checked"] for word in ("GPUs", "data"))
    assert not Path("nowhere").exists()
    train("run", "--price=2").refused("--dry-run")


def test_a_run_is_timed_by_this_machines_rate_and_only_for_what_is_left(stranger):
    stranger()
    assert "assumed" in fields(train("run", "--dry-run"))["Time"]
    train("run", "--stop-after", 15).ok()
    (rate,) = known_rates()
    median = statistics.median(metrics("run", "tokens_per_second"))
    assert rate.seconds_per_step == pytest.approx(128 / median)

    said = fields(train("run", "--dry-run"))
    assert ("measured here" in said["Time"], said["Still to do"]) == (True, "5 steps and the test")
    long = fields(train("long", "--dry-run", train__tokens=128e6, data__max_epochs=999))
    assert numbers(long["Time"])[0] == pytest.approx(1e6 * rate.seconds_per_step / 3600, 0.06)
    assert "arithmetic, from" in fields(train("wide", "--dry-run", model__emb_dim=48))["Time"]
    train("run").ok()
    assert fields(train("run", "--dry-run"))["Still to do"] == "nothing"


def test_a_runs_dry_run_refuses_what_the_run_would():
    train("run").ok()
    train("run", "--dry-run", train__seed=1).refused("different experiment")
    train("new", "--dry-run", train__tokens=1e9).refused("too few tokens")
    Path("mine").mkdir()
    Path("mine/report.md").write_text("notes")
    train("mine", "--dry-run").refused("report.md")


def test_what_the_disk_cannot_hold_is_refused_at_the_start(started, monkeypatch):
    write(seeds="[1, 2]", more="set: {model.emb_dim: 128}")
    with monkeypatch.context() as patch:
        patch.setattr("gpt.files.free_space", lambda path: 20e6)  # enough for one run
        train("run", "--dry-run", model__emb_dim=128).ok()
        train("run", "--dry-run", model__emb_dim=256).refused("the run needs", "--run-dir")
        study("--dry-run").refused("the study needs", "--out")
        study().refused("the study needs", "--out")
        assert not Path("out").exists()

    promised = 1e6 * numbers(fields(study("--dry-run"))["Disk"])[0]
    study().ok()
    used = sum(path.lstat().st_size for path in Path("out").rglob("*"))
    assert 20e6 < used < promised < 1.3 * used
    monkeypatch.setattr("gpt.files.free_space", lambda path: 0)
    assert fields(study("--dry-run"))["Runs"] == "0 to do, 4 finished"


@pytest.mark.slow
def test_a_study_counts_what_is_left_and_measures_its_noise(started):
    grid = "grid_seeds: 1\ngrid: {train.learning_rate: [1e-4, 1e-2, 1]}"
    write(more=grid)
    before = fields(study("--dry-run"))
    assert (before["Runs"], "assumed" in before["Detects"]) == ("12 to 18 to do, 0 finished", True)
    assert not Path("out").exists()
    study().ok()

    write(seeds="[1, 2, 3, 4]", more=grid)
    files = snapshot("out")
    said = fields(study("--dry-run", "--price=1"))
    assert snapshot("out") == files
    assert (said["Runs"], said["Tokens"]) == ("2 to do, 12 finished", "5,120")
    deviation = statistics.stdev(b - a for a, b in zip(losses("a"), losses("b")))
    least, measured = numbers(said["Detects"])
    assert measured == pytest.approx(deviation, 0.06)
    assert least == pytest.approx(2.128 * deviation, 0.07)  # from the noncentral t, for 4 pairs
    assert "14 runs, of which 12 are finished" in study().ok().err


@pytest.mark.parametrize(
    ("seeds", "advice"), [("[1, 2, 3, 4]", "8 --nproc-per-node 1"), ("[1]", "2 --nproc-per-node 4")]
)
def test_the_gpus_are_shared_so_that_none_is_idle(seeds, advice, monkeypatch):
    monkeypatch.setattr(Machine, "of", lambda *_: Machine("A100", 8, is_here=False))
    monkeypatch.setattr("gpt.files.free_space", lambda path: 10**15)
    write(seeds=seeds, more="set: {train.tokens: 1e11, data.max_epochs: 1e9}")
    assert advice in fields(study("--dry-run"))["Recommended"]


@pytest.mark.parametrize("name", shipped(STUDIES))
def test_every_shipped_study_has_a_dry_run(name, monkeypatch):
    monkeypatch.setattr("gpt.files.free_space", lambda path: 10**15)
    said = fields(gptlab("study", name, "nowhere", "--dry-run"))
    assert {"Runs", "Tokens", "Disk", "Time", "Recommended"} <= said.keys()
    if name == "8xa100m40-rmsnorm":
        assert numbers(said["Detects"]) == [0.024, 0.019]
