"""Signals, dead ranks, full disks and full memory, in real processes."""

import os
import random
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from support.processes import (
    Forked,
    free_port,
    run_ranks,
    start_ranks,
    torchrun,
    wait_until,
)
from support.runs import (
    assert_same_run,
    metrics,
    report,
    saved_steps,
    train,
    train_args,
    wait_for_step,
)

from gpt.training.trainer import Trainer

LONG = {"train__tokens": 150 * 128, "train__checkpoint_interval": 20, "model__drop_rate": 0.1}


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_stops_all_at_one_saved_step(number):
    ranks = start_ranks(2, *train_args("run", train__tokens=400_000))
    wait_for_step("run", 3)
    ranks[1].signal(number)
    assert "run the same command again" in [rank.wait().ok() for rank in ranks][0].out  # noqa: RUF015
    assert report("run")["status"] == "stopped"
    assert saved_steps("run")[-1] == report("run")["steps"] == len(metrics("run", "step"))


@pytest.mark.slow
def test_torchrun_is_stopped_loses_a_rank_and_ends_in_the_same_bytes():
    run_ranks(2, *train_args("unbroken", **LONG))
    launcher = ("--standalone", "--nproc_per_node=2", "--max-restarts=1")

    first = torchrun("-m", "gpt", *train_args("run", **LONG), launcher=launcher)
    wait_for_step("run", 5)
    first.signal(signal.SIGTERM)
    assert "To continue" in first.wait().out
    stopped_at = report("run")["steps"]
    assert saved_steps("run")[-1] == stopped_at < 100

    second = torchrun("-m", "gpt", *train_args("run", **LONG), launcher=launcher)
    wait_for_step("run", stopped_at + 25)
    os.kill(children(second.pid)[-1], signal.SIGKILL)
    assert second.wait().ok().err.count("Resuming from step") == 2
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_others_end_when_a_rank_dies_or_hangs(number):
    ranks = start_ranks(2, *train_args("run", train__tokens=400_000, train__collective_timeout=3))
    wait_for_step("run", 3)
    ranks[1].signal(number)
    survivor = ranks[0].wait().ok(1)
    assert "Lost contact with another rank" in survivor.err
    assert "Traceback" not in survivor.err


@pytest.mark.slow
def test_two_machines_resume_without_a_shared_folder(workspace):
    run_ranks(2, *train_args("unbroken", model__drop_rate=0.1))
    for machine in ("a", "b", "replacement"):
        Path(machine).mkdir()
        for name in ("tiny.yaml", "datasets"):
            Path(machine, name).symlink_to(workspace / name)

    def launch(machines, *options):
        meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
        command = ("-m", "gpt", *train_args("run", *options, model__drop_rate=0.1))
        launchers = [
            torchrun(
                *command, launcher=(*meeting, f"--node-rank={rank}"), cwd=machine, env=one_thread
            )
            for rank, machine in enumerate(machines)
        ]
        return [launcher.wait().ok() for launcher in launchers]

    one_thread = {"OMP_NUM_THREADS": "1"}
    launch(["a", "b"], "--stop-after", 7)
    assert saved_steps("a/run") == saved_steps("b/run") == [7]
    assert "Resuming from step 7" in launch(["replacement", "b"])[0].err
    assert_same_run("replacement/run", "unbroken")
    assert_same_run("b/run", "unbroken")


def test_two_machines_resume_from_the_newer_of_their_checkpoints():
    train("a", "--stop-after", 3).ok()
    train("b", "--stop-after", 7).ok()
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    machines = [
        Forked(*train_args(run), env=meeting | {"RANK": str(rank), "LOCAL_RANK": "0"})
        for rank, run in enumerate("ab")
    ]
    first, _ = (machine.wait().ok() for machine in machines)
    assert "Resuming from step 7" in first.err


def test_two_machines_can_share_a_folder():
    run_ranks(2, *train_args("unbroken"))
    run_ranks(2, *train_args("run", "--stop-after", 7), env={"LOCAL_RANK": "0"})
    run_ranks(2, *train_args("run"), env={"LOCAL_RANK": "0"})
    assert_same_run("run", "unbroken")


def limit_file_size():
    """The kernel then fails a write part of the way through, as it does on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


def test_a_save_that_fails_names_the_disk_and_costs_no_checkpoint():
    Forked(*train_args("unbroken")).wait().ok()
    Forked(*train_args("run", "--stop-after", 5)).wait().ok()
    full = Forked(*train_args("run", train__keep_checkpoints=1), before=limit_file_size)
    full.wait().refused("step-00000010", "disk has", "free")
    assert {p.name for p in Path("run/checkpoints").iterdir()} == {
        "step-00000005",
        "latest",
        "best",
    }
    Forked(*train_args("run")).wait().ok()
    assert_same_run("run", "unbroken")


def test_running_out_of_memory_names_a_microbatch_size(monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    train("run").refused("Out of memory", "train.microbatch_size=4")


@pytest.mark.parametrize("kills", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments_ends_in_the_same_bytes(kills):
    settings = {"train__tokens": 128 * 12 * kills, "train__checkpoint_interval": 2}
    settings |= {"model__drop_rate": 0.1, "model__emb_dim": 128}
    run_ranks(2, *train_args("unbroken", **settings))

    def is_saving():
        return any(Path("run/checkpoints").glob(".step-*"))

    rng, during_saves = random.Random(0), 0
    for _ in range(kills):
        done = max(saved_steps("run"), default=0)
        ranks = start_ranks(2, *train_args("run", **settings))
        moment = rng.choice(["start-up", "step", "save", "save"])
        if moment != "start-up":
            wait_until(lambda done=done: max(saved_steps("run"), default=0) > done)
        if moment == "save":
            wait_until(is_saving)
        time.sleep(rng.uniform(0, {"start-up": 0.4, "step": 0.15, "save": 0.01}[moment]))
        for rank in ranks:
            assert rank.status in (None, 1)
            rank.kill()
        for rank in ranks:
            assert "damaged" not in rank.wait().err
        during_saves += moment != "start-up" and is_saving()

    run_ranks(2, *train_args("run", **settings))
    assert_same_run("run", "unbroken")
    print(f"{during_saves} of {kills} kills left a checkpoint half written or half deleted")
    assert during_saves >= kills // 5
