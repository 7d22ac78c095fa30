"""The CUDA path on the null GPU. It shows crashes, syncs and recompiles, and no numerics."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import null_gpu, processes
from support.processes import ROOT, Command, torchrun
from support.runs import (
    metrics,
    report,
    resolved,
    saved_steps,
    sets,
    strict_json,
    train_args,
    wait_for_step,
)

from gpt.config.shipped import shipped
from gpt.data.token_file import token_writer
from gpt.training.devices.device import DTYPES
from gpt.training.devices.microbatch import estimate_memory

pytestmark = pytest.mark.rehearsal

MAIN = "8xa100m40-rmsnorm-4-pytorch-rmsnorm"
FULL_SIZE = [name for name in shipped() if name.startswith("8xa100")]
MIXTURE, SPEEDRUN = "8xa100m40-mixture", "8xa100m40-speedrun"
# These count DDP's copy of each gradient into its bucket, of which there are 100 to 150.
MOST_LAUNCHES = {MAIN: 754, "8xa100m40-modern": 818, MIXTURE: 1420}
MOST_LAUNCHES |= {SPEEDRUN: 1690, f"{SPEEDRUN}-shortcuts": 1950}  # in two microbatches


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(processes, "TIMEOUT", 1200)  # eight ranks compile on as few as two cores


def rehearse(name, *options, syncs=0):
    command = Command(sys.executable, ROOT / "benchmarks/rehearse.py", name, "--json", *options)
    counts = strict_json(command.wait().ok().out)
    clean = {"compiled": True, "graphs": 1, "graph_breaks": 0, "host_syncs": syncs}
    clean |= {"host_copies": 1 + syncs, "other_gpus_used": 0}  # the one copy is the batch
    assert {key: counts[key] for key in clean} == clean
    return counts


def assert_estimate_covers(name, counts):
    fixed, each = estimate_memory(resolved(name).model, DTYPES[counts["precision"]])
    estimate = (fixed + each * counts["microbatch_size"]) / 2**30
    assert 0.6 * estimate < counts["peak_gib"] < estimate


@pytest.mark.parametrize("name", FULL_SIZE)
def test_every_full_size_config_compiles_cleanly_for_the_a100(name):
    counts = rehearse(name, "--ranks=8", syncs=12 if name == MIXTURE else 0)  # one in each block
    assert counts["precision"] == "bf16"
    assert counts["microbatch_size"] == (32 if name.startswith(SPEEDRUN) else 12)
    assert 300 < counts["launches"] <= MOST_LAUNCHES.get(name, 912)
    assert name != MAIN or counts["triton_gb"] <= 20
    assert_estimate_covers(name, counts)


def test_on_the_modern_configs_twelve_sequences_the_speedrun_moves_fewer_bytes():
    counts = rehearse(SPEEDRUN, "--ranks=8", "--set=train.batch_size=96")
    assert counts["launches"] <= 925
    assert counts["triton_gb"] < 30.7


def test_a_mixture_never_waits_for_an_h100():
    assert rehearse(MIXTURE, "--gpu=H100", "--set=model.n_layers=2")["host_syncs"] == 0


@pytest.mark.parametrize(("gpu", "precision"), [("H100", "bf16"), ("T4", "fp16")])
def test_a_small_config_compiles_cleanly_for_other_gpus(gpu, precision):
    counts = rehearse("quickstart-modern", "--ranks=2", f"--gpu={gpu}", "--set=model.drop_rate=0.1")
    assert gpu in counts["device"]
    assert counts["precision"] == precision


def test_one_card_of_24_gb_holds_its_config():
    counts = rehearse("1gpu-24gb", "--ranks=1", "--gpu=RTX4090")
    assert counts["peak_gib"] < 16
    assert_estimate_covers("1gpu-24gb", counts)


def test_one_h100_takes_larger_microbatches():
    counts = rehearse(MAIN, "--ranks=1", "--gpu=H100")
    assert counts["microbatch_size"] == 32
    assert_estimate_covers(MAIN, counts)


def run_script(text, gpus=1):
    Path("script.py").write_text(text)
    env = null_gpu.environment(count=gpus) | {"PYTHONPATH": str(ROOT / "tests")}
    return Command(sys.executable, "script.py", env=env).wait().ok().out


PLANTED = """
import sys, torch
sys.path.insert(0, {benchmarks!r})
import rehearse
from gpt.config import load_config
from gpt.training.trainer import Trainer

step = Trainer.train_step
Trainer.train_step = lambda *args: (step(*args)["loss"].item(), torch.ones(1, device="cuda:0"))
counts = rehearse.count_step(load_config("tiny", ["train.device=cuda", "train.compile=false"]), 1)
print(counts["host_syncs"], counts["host_copies"], counts["other_gpus_used"])
"""


def test_a_planted_sync_and_a_misplaced_tensor_are_counted():
    assert run_script(PLANTED.format(benchmarks=str(ROOT / "benchmarks")), 2) == "1 2 1\n"


COPIES = """
import torch
from support import null_gpu
from gpt.training.checkpointing.host_copy import HostCopy

copy = HostCopy()
for value in (1.0, 2.0):
    tensors = {name: torch.full((9,), value).cuda() for name in "ab"}
    with null_gpu.requests() as requests:
        wait = copy.start(tensors)
    print(*sorted({words[0] for words in requests}), wait()["b"].unique().item())
"""


def test_checkpoints_are_copied_into_reused_pinned_buffers_without_waiting():
    assert run_script(COPIES) == "download pinning 1.0\ndownload 2.0\n"


@pytest.fixture
def fineweb():
    """Sparse files of zeros, in which the config's own validation and test slices fit."""
    folder = Path("datasets/gpjt/fineweb-gpt2-tokens")
    folder.mkdir(parents=True)
    for name, tokens in (("train", 10**7), ("validation", 10**8)):
        with token_writer(folder / f"{name}.safetensors") as file:
            file.seek(2 * tokens - 2, os.SEEK_CUR)
            file.write(bytes(2))
    yield
    shutil.rmtree("runs", ignore_errors=True)  # 2 GB a checkpoint


def test_the_main_job_starts_stops_resumes_and_reports_on_eight_ranks(fineweb):
    shortened = sets({"train__tokens": 60 * 98_304, "train__checkpoint_interval": 20})
    run = Path("runs", MAIN)

    def launch():
        env = null_gpu.environment(count=8) | {"TORCH_LOGS": "recompiles,graph_breaks"}
        command = (ROOT / "ddp_train.py", MAIN, "datasets", *shortened)
        return torchrun(*command, launcher=("--standalone", "--nproc_per_node=8"), env=env)

    first = launch()
    processes.wait_until(lambda: first.status is not None or (run / "metrics.jsonl").exists())
    assert first.status is None, first.wait().err
    wait_for_step(run, 20)
    first.signal(signal.SIGTERM)
    stopped = first.wait()
    assert "To continue" in stopped.out, stopped.err
    assert 20 <= (step := report(run)["steps"]) == saved_steps(run)[-1] < 60

    resumed = launch().wait().ok()
    assert f"Resuming from step {step}" in resumed.err
    for said in (stopped.err, resumed.err):
        assert "Recompiling" not in said
        assert "Graph break" not in said
    facts = {"status": "completed", "ranks": 8, "precision": "bf16", "compiled": True}
    facts |= {"microbatch_size": 12, "test_tokens": 19_660_800, "notes": []}
    assert facts.items() <= report(run).items()
    assert metrics(run, "step") == list(range(1, 61))
    assert metrics(run, "val_loss")[19] is not None
    assert (run / "loss.png").exists()


HANGS_ONCE = """
import os, time
from support import null_gpu
from gpt.cli import main
from gpt.training.trainer import Trainer

step = Trainer.train_step

def faulty(self, at, *rest):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and at.number == 15:
        null_gpu.hang()
        step(self, at, *rest)
        time.sleep(600)
    time.sleep(2 * (at.number > 10))  # long enough for a stale abort to strike
    return step(self, at, *rest)

Trainer.train_step = faulty
main()
"""


def test_the_restart_after_an_nccl_timeout_is_not_aborted():
    Path("hangs.py").write_text(HANGS_ONCE)
    env = null_gpu.environment(count=2) | {"PYTHONPATH": str(ROOT / "tests")}
    env |= {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "6", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
    settings = {"train__device": "cuda", "train__compile": False, "train__collective_timeout": 8}
    launcher = ("--standalone", "--nproc_per_node=2", "--max-restarts=1")
    result = torchrun("hangs.py", *train_args("run", **settings), launcher=launcher, env=env).wait()
    assert "Watchdog caught collective operation timeout" in result.ok().err
    assert "Resuming from step 10" in result.err
    assert report("run")["status"] == "completed"


def test_gpus_checks_each_gpu_and_carries_on_past_a_failure():
    def gpus(**env):
        env |= null_gpu.environment(count=2)
        return Command(sys.executable, "-m", "gpt", "gpus", env=env).wait()

    out = gpus().ok().out
    assert out.count("runs Triton kernels") == 2
    assert "NCCL sums 652 MB over 2 GPUs" in out

    broken = gpus(CC="no-such-compiler").refused("2 of the checks failed")
    assert broken.out.count("cannot run a Triton kernel") == 2
    assert "build-essential" in broken.out
    assert "NCCL sums" in broken.out
