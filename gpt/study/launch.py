"""Run trials as ordinary training processes, one after another or side by side."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from gpt import files
from gpt.console import say
from gpt.errors import UserError
from gpt.records.run_folder import config_text
from gpt.study.design import Trial
from gpt.training.loop.signals import SIDE_BY_SIDE

# Without HUP in this list, torchrun keeps ignoring it, as the study does.
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--signals-to-handle=SIGTERM,SIGINT,SIGQUIT",
]


def share_out(parallel: int, ranks: int, on_gpus: bool) -> list[dict[str, str]]:
    """The environment of each place in which a run can go: its own GPUs, and its share of cores."""
    cores = max(1, torch.get_num_threads() // (parallel * ranks))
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


def is_finished(trial: Trial) -> bool:
    report = trial.folder.report()
    return report is not None and report.settles(trial.config)


@dataclass
class Launcher:
    datasets: Path
    ranks: int
    places: list[dict[str, str]]
    stop_requested: Callable[[], bool]
    check: Callable[[Trial], None]
    """Called with each trial that has ended."""
    trust_code: bool
    crashed: set[str] = field(default_factory=set)

    def run(self, trials: list[Trial]) -> None:
        """Seed by seed, so that a study cut short is still paired, and drift falls on all arms."""
        waiting = [t for t in trials if not is_finished(t) and t.name not in self.crashed]
        waiting.sort(key=lambda trial: trial.seed)
        running: dict[int, tuple[Trial, subprocess.Popen[bytes]]] = {}
        done, total = 0, len(waiting)
        try:
            while (waiting or running) and not self.stop_requested():
                for number, place in enumerate(self.places):
                    if number in running and running[number][1].poll() is not None:
                        done += 1
                        trial, process = running.pop(number)
                        process.communicate()  # which closes its pipe
                        self.check(trial)
                        say(f"[{done}/{total}] {self._outcome(trial)}")
                    if number not in running and waiting:
                        running[number] = waiting[0], self._start(waiting.pop(0), place)
                time.sleep(0.05)
        finally:
            for _, process in running.values():
                process.terminate()  # which saves a checkpoint
            for _, process in running.values():
                process.communicate()

    def _start(self, trial: Trial, place: dict[str, str]) -> "subprocess.Popen[bytes]":
        folder = trial.folder.path.absolute()
        folder.parent.mkdir(parents=True, exist_ok=True)
        code = os.path.relpath(trial.code_folder.resolve(), folder.parent.resolve())
        imports = tuple(f"{code}/{file}" for file in trial.cell.recipe.code.imports)
        text = config_text(trial.config.model_copy(update={"imports": imports}))
        files.write_whole(config := trial.config_file.absolute(), text)
        torchrun = [*TORCHRUN, f"--nproc_per_node={self.ranks}"]
        train = ["-m", "gpt", "train", str(config), str(self.datasets.absolute())]
        command = [sys.executable, *torchrun * (self.ranks > 1), *train, f"--run-dir={folder}"]
        command += ["--trust-code"] * self.trust_code
        with trial.log_file.open("wb") as log:
            # The pipe closes if the study is killed, and the run takes that as a request to stop.
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=os.environ | place
            )

    def _outcome(self, trial: Trial) -> str:
        report = trial.folder.report()
        if report and report.test_loss is not None:
            return f"{trial.name}: test loss {report.test_loss:.4f}"
        if report and (report.status == "diverged" or self.stop_requested()):
            return f"{trial.name}: {report.summary()['Status']}"
        self.crashed.add(trial.name)
        lines = trial.log_file.read_text("utf-8", "replace").splitlines()
        cause = next((f" {line}" for line in lines if line.startswith("Error:")), "")
        return f"{trial.name}: crashed; see {trial.log_file}.{cause}"
