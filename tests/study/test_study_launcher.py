"""Real processes: parallel runs, torchrun and GPUs."""

import signal

import pytest
import torch
from support.processes import Forked, gptlab
from support.runs import report, wait_for_step
from support.studies import arms, losses, study, write

from gpt.study.launch import LocalLauncher


@pytest.mark.slow
def test_real_runs_side_by_side_are_interrupted_and_continued():
    write(seeds="[1]", more="set: {train.tokens: 25600}")
    command = ["study", "s", "datasets", "--out", "out", "--parallel=2"]
    first = Forked(*command)
    wait_for_step("out/runs/a/seed-1", 3)
    first.signal(signal.SIGTERM)
    assert "same command again" in first.wait().ok(1).out
    assert arms()["a"]["runs"][0]["status"] == "stopped"
    gptlab(*command).ok()
    assert report("out/runs/a/seed-1")["resumed"]
    assert losses("b") == [report("out/runs/b/seed-1")["test_loss"]] != [None]


@pytest.mark.slow
def test_real_runs_go_under_torchrun():
    write("{a: {}}", "[1]")
    study("--nproc-per-node=2").ok()
    assert report("out/runs/a/seed-1")["ranks"] == 2


def test_runs_side_by_side_get_their_own_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    slots = LocalLauncher(2, 2, on_gpus=True).free_slots
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in slots] == ["7,5", "3,1"]
