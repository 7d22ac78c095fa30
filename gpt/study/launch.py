"""Run trials as ordinary training processes, one after another or side by side."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from gpt import files
from gpt.config import Config
from gpt.console import say
from gpt.errors import UserError
from gpt.records.run_folder import config_text
from gpt.study.trial_store import TrialStore
from gpt.study.trials import Trial
from gpt.subprocesses import environment_for_gptlab
from gpt.training.signals import SIDE_BY_SIDE

# Without HUP in this list, torchrun keeps ignoring it, as the study does.
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--signals-to-handle=SIGTERM,SIGINT,SIGQUIT",
]
WANDB_JOB_TYPE_LENGTH = 64


def threads_per_rank(parallel: int, ranks: int) -> int:
    return max(1, torch.get_num_threads() // (parallel * ranks))


def share_out(parallel: int, ranks: int, on_gpus: bool) -> list[dict[str, str]]:
    """The environment of each place in which a run can go: its own GPUs, and its share of cores."""
    cores = threads_per_rank(parallel, ranks)
    places = [{SIDE_BY_SIDE: str(parallel), "OMP_NUM_THREADS": str(cores)} for _ in range(parallel)]
    if on_gpus:
        count = torch.cuda.device_count()
        if parallel * ranks > count:
            raise UserError(
                f"--parallel {parallel} with --nproc-per-node {ranks} needs {parallel * ranks} "
                f"GPUs, and this machine has {count}. Lower one of them."
            )
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        for number, place in enumerate(places):
            place["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[number * ranks : (number + 1) * ranks])
    return places


@dataclass
class Launcher:
    store: TrialStore
    places: list[dict[str, str]]
    stop_requested: Callable[[], bool]

    def run(self, awaited: Callable[[], list[Trial]]) -> None:
        """`awaited` is asked again whenever a run has ended, as its outcome may call for others."""
        running: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}
        waiting = awaited()
        try:
            while (waiting or running) and not self.stop_requested():
                for number, place in enumerate(self.places):
                    if number in running and running[number][1].poll() is not None:
                        ended = self._outcome(*running.pop(number))
                        busy = [trial for trial, _ in running.values()]
                        waiting = [trial for trial in awaited() if trial not in busy]
                        say(f"{ended}  [{len(waiting) + len(running)} to go, so far]")
                    if number not in running and waiting and not self.stop_requested():
                        running[number] = waiting[0], self._start(waiting.pop(0), place)
                time.sleep(0.05)
        finally:
            for _, process in running.values():
                process.terminate()  # which saves a checkpoint
            for _, process in running.values():
                process.communicate()
        for trial, _ in running.values():
            self.store.enter(trial, was_stopped=True)

    def _start(self, trial: Trial, place: dict[str, str]) -> "subprocess.Popen[bytes]":
        folder, ranks = trial.folder.path.absolute(), self.store.ranks
        folder.parent.mkdir(parents=True, exist_ok=True)
        files.write_whole(config := trial.config_file.absolute(), config_text(self._config(trial)))
        torchrun = [*TORCHRUN, f"--nproc_per_node={ranks}"] if ranks > 1 else []
        train = ["-m", "gpt", "train", str(config), str(self.store.datasets.absolute())]
        command = [sys.executable, *torchrun, *train, f"--run-dir={folder}"]
        if self.store.study.loader.trust_code:
            command.append("--trust-code")
        if self.store.accepted_changes:  # the ledger still refuses any other, once the run ends
            command.append("--accept-code-change")
        environment = environment_for_gptlab() | place
        with trial.log_file.open("wb") as log:
            # The pipe closes if the study is killed, and the run takes that as a request to stop.
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )

    def _config(self, trial: Trial) -> Config:
        cell, wandb = trial.cell, trial.cell.config.wandb
        names = {
            "name": ", ".join(filter(None, [wandb.name, trial.name])),
            "group": wandb.group or ", ".join(filter(None, [self.store.study.name, cell.rung])),
            "job_type": wandb.job_type or cell.arm[:WANDB_JOB_TYPE_LENGTH],
        }
        trunk = self.store.trunks.branch_point(trial, self.store)
        train = {
            "seed": trial.seed,
            "branch_from": trunk and str(trunk),
            "keep_steps": self.store.trunks.kept_steps(cell),
        }
        config = cell.config.updated(train=train, wandb=names if wandb.project else {})
        code = os.path.relpath(trial.code_folder.resolve(), trial.folder.path.parent.resolve())
        imports = tuple(f"{code}/{file}" for file in cell.recipe.code.imports)
        return config.model_copy(update={"imports": imports})

    def _outcome(self, trial: Trial, process: "subprocess.Popen[bytes]") -> str:
        process.communicate()  # which closes its pipe
        outcome = self.store.enter(trial, was_stopped=self.stop_requested())
        if outcome.test_loss is not None:
            return f"{trial.name}: test loss {outcome.test_loss:.4f}"
        if outcome.status != "crashed":
            return f"{trial.name}: {outcome.status}"
        lines = trial.log_file.read_text("utf-8", "replace").splitlines()
        cause = next((line for line in lines if line.startswith("Error:")), None)
        if cause is None:
            cause = _how_it_ended(process.poll() or 0)
            with suppress(OSError), trial.log_file.open("a") as log:  # the disk may be full
                log.write(f"{cause}\n")
        return f"{trial.name}: crashed; see {trial.log_file}. {cause}"


def _how_it_ended(status: int) -> str:
    if status == -signal.SIGKILL:
        return "Its process was killed, which the system does when memory runs out."
    if status < 0:
        return f"Its process was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"Its process exited with status {status} before the run was finished."
