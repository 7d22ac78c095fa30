"""Launchers start a study's runs as `gptlab train` processes, and say when each has ended."""

import os
import subprocess
import sys
from typing import Protocol

import torch

from gpt.errors import UserError
from gpt.study.trials import Trial
from gpt.subprocesses import environment_for_gptlab
from gpt.training.signals import SIDE_BY_SIDE

# SIGHUP is left out, so that torchrun ignores a dropped connection, as the study does.
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--signals-to-handle=SIGTERM,SIGINT,SIGQUIT",
]


class Launcher(Protocol):
    """Decides where runs go. The study reads each result from the trial's folder."""

    def has_room(self) -> bool:
        """Whether another run can start now."""

    def start(self, trial: Trial, arguments: list[str]) -> None:
        """Start `gptlab` with these arguments, and send its output to `trial.log_file`."""

    def poll(self, trial: Trial) -> int | None:
        """The run's exit status, which frees its place, or None while it is going."""

    def stop(self) -> None:
        """Ask every run to save a checkpoint and stop, and wait until all have."""


class LocalLauncher:
    """Runs on this machine, `parallel` at a time, each with its own GPUs and part of the cores."""

    def __init__(self, parallel: int, ranks: int, on_gpus: bool) -> None:
        self.ranks = ranks
        self.threads_per_rank = max(1, torch.get_num_threads() // (parallel * ranks))
        self.environment = {
            SIDE_BY_SIDE: str(parallel),
            "OMP_NUM_THREADS": str(self.threads_per_rank),
        }
        # A slot is a place for one run, in the form of the variables that select its GPUs.
        self.free_slots = _gpu_slots(parallel, ranks) if on_gpus else [{} for _ in range(parallel)]
        self.running: dict[Trial, tuple[subprocess.Popen[bytes], dict[str, str]]] = {}

    def has_room(self) -> bool:
        return bool(self.free_slots)

    def start(self, trial: Trial, arguments: list[str]) -> None:
        torchrun = [*TORCHRUN, f"--nproc_per_node={self.ranks}"] if self.ranks > 1 else []
        command = [sys.executable, *torchrun, "-m", "gpt", *arguments]
        slot = self.free_slots.pop(0)
        environment = environment_for_gptlab() | self.environment | slot
        with trial.log_file.open("wb") as log:
            # The pipe closes if the study is killed, and the run takes that as a request to stop.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )
        self.running[trial] = (process, slot)

    def poll(self, trial: Trial) -> int | None:
        process, slot = self.running[trial]
        if process.poll() is not None:
            process.communicate()  # closes the pipe
            del self.running[trial]
            self.free_slots.append(slot)
        return process.returncode

    def stop(self) -> None:
        for process, _ in self.running.values():
            process.terminate()
        for process, _ in self.running.values():
            process.communicate()


def _gpu_slots(parallel: int, ranks: int) -> list[dict[str, str]]:
    count = torch.cuda.device_count()
    if parallel * ranks > count:
        raise UserError(
            f"--parallel {parallel} with --nproc-per-node {ranks} needs {parallel * ranks} "
            f"GPUs, and this machine has {count}. Lower one of them."
        )
    all_gpus = ",".join(map(str, range(count)))
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + ranks])}
        for first in range(0, parallel * ranks, ranks)
    ]
