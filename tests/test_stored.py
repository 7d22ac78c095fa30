"""What a release has stored opens in every later one. Never rewrite the files in stored/."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.processes import gptlab
from support.runs import assert_close_runs, metrics, report

STORED = Path(__file__).parent / "stored"


def write_squares():
    """The stored runs' data, which unlike the built-in text is the same on every Python."""
    Path("datasets/squares").mkdir()
    for name in ("train", "validation"):
        tokens = (np.arange(4000) ** 2 % 13).astype(np.uint16)
        save_file({"tokens": tokens}, f"datasets/squares/{name}.safetensors")


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.iterdir()))
def test_a_stored_run_opens_and_carries_on_as_a_new_one_would(name):
    """This also pins the initial weights, the data order and the schedule."""
    write_squares()
    shutil.copytree(STORED / name, "stored")
    gptlab("report", "stored").ok()
    gptlab("export", "stored", "--out", "out").ok()
    earlier = metrics("stored", "loss")

    for run in ("new", "stored"):
        gptlab("train", STORED / name / "config.yaml", "datasets", "--run-dir", run).ok()
    assert report("stored")["resumed"]
    assert metrics("stored", "loss")[: len(earlier)] == earlier
    assert_close_runs("stored", "new", 1e-4)
