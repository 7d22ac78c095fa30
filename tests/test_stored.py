"""What a release has stored opens in every later one. Never rewrite the files in stored/."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import gptlab
from support.reference import random_ids
from support.runs import (
    assert_close_runs,
    metrics,
    report,
    snapshot,
    strict_json,
    train,
    write_dataset,
)

from gpt.inference.loading import load_model

STORED = Path(__file__).parent / "stored"
RUNS = sorted(path.parent.name for path in STORED.glob("*/config.yaml"))


def write_squares():
    """The stored runs' data, which unlike the built-in text is the same on every Python."""
    tokens = np.arange(4000) ** 2 % 13
    write_dataset("squares", tokens, tokens)
    write_dataset("cubes", np.arange(4000) ** 3 % 11, np.arange(5, 4005) ** 3 % 11)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_opens_and_carries_on_as_a_new_one_would(name, monkeypatch):
    """This also pins the initial weights, the data order, the schedule and their record."""
    write_squares()
    shutil.copytree(STORED / name, "stored")
    gptlab("report", "stored").ok()
    gptlab("export", "stored", "--out", "out", "--trust-code", "--allow-unfinished").ok()
    earlier = metrics("stored", "loss")

    command = ("train", STORED / name / "config.yaml", "datasets", "--trust-code", "--run-dir")
    gptlab(*command, "stored").ok()
    # The first stored run was tested on its training file, which a new one may not be.
    monkeypatch.setattr("gpt.training.spec.check_held_out", lambda data: None)
    gptlab(*command, "new").ok()
    assert report("stored")["resumed"]
    assert metrics("stored", "loss")[: len(earlier)] == earlier
    assert_close_runs("stored", "new", 1e-4)


def test_a_stored_dataset_trains_and_is_known_as_ours():
    shutil.copytree(STORED / "format-1-dataset", "datasets/stored")
    slices = {"data__validation": "null", "data__test": "null"}
    train("run", data__dataset="stored", **slices).ok()
    assert report("run")["test_loss"] < 4
    command = ("prepare", "tiny.yaml", "--tokenizer=bytes", "--out", "datasets/stored")
    gptlab(*command).refused("already holds a dataset")
    gptlab(*command, "--overwrite").ok()


@pytest.mark.parametrize("name", ["format-1-export", "format-2-export"])
def test_a_stored_export_holds_its_runs_model_and_is_known_as_ours(name):
    run, ids = STORED / "format-1-muon", random_ids(2, 8)
    assert torch.equal(load_model(STORED / name).model(ids), load_model(run).model(ids))
    for out in ("untouched", "edited"):
        shutil.copytree(STORED / name, out)
    gptlab("export", run, "--out", "untouched", "--overwrite", "--allow-unfinished").ok()
    with Path("edited/README.md").open("a") as card:
        card.write("\nMy own words.\n")
    gptlab("export", run, "--out", "edited", "--overwrite", "--allow-unfinished").refused(
        "README.md"
    )


def test_a_stored_export_with_parts_holds_its_runs_model():
    names, ids = ("format-2-parts", "format-2-parts-export"), random_ids(2, 8)
    assert torch.equal(*(load_model(STORED / name, trust_code=True).model(ids) for name in names))


def stored_runs():
    return {path: state for path, state in snapshot("out").items() if "runs" in path.parts}


def assert_holds(record, earlier):
    if isinstance(earlier, dict | list):
        for key in earlier if isinstance(earlier, dict) else range(len(earlier)):
            assert_holds(record[key], earlier[key])
    else:
        assert record == pytest.approx(earlier)


@pytest.mark.parametrize("name", ["format-1-study", "format-2-study"])
def test_a_stored_study_opens_and_runs_nothing_again(name):
    write_squares()
    shutil.copytree(STORED / name, "out")
    assert "baseline" in gptlab("report", "out").ok().out
    runs, earlier = stored_runs(), strict_json(Path("out/study.json").read_text())
    gptlab("study", "out/study.yaml", "datasets", "--out", "out").ok()
    assert stored_runs() == runs
    assert_holds(strict_json(Path("out/study.json").read_text()), earlier | {"format": 2})


def test_an_edit_is_noticed_in_a_run_from_before_source_was_compared():
    write_squares()
    shutil.copytree(STORED / "format-2-parts", "stored")
    source = Path("stored/code/parts.py").read_text()
    Path("mine.yaml").write_text(
        Path("stored/config.yaml")
        .read_text()
        .partition("\n")[2]
        .replace("code/parts.py", "mine.py")
    )
    command = ("train", "mine.yaml", "datasets", "--run-dir", "stored", "--dry-run")
    Path("mine.py").write_text(source + "\n# A comment.\n")
    gptlab(*command).ok()
    Path("mine.py").write_text(
        source.replace("super().__init__(", "self.new = 1; super().__init__(")
    )
    gptlab(*command).refused("trained with other code", "self.new = 1")
