"""What a run costs beyond its steps: python benchmarks/run_costs.py DATASETS"""

import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from measure import gptlab

import gpt
from gpt.data.dataset_folder import TRAIN_FILE, VALIDATION_FILE
from gpt.data.token_file import token_writer
from gpt.training import trainer
from gpt.training.loggers import NonFatal
from gpt.training.trainer import Trainer

SECONDS: Counter[str] = Counter()


def clock(owner: Any, name: str) -> None:
    function = getattr(owner, name)

    def clocked(*args: Any) -> Any:
        started = time.perf_counter()
        result = function(*args)
        SECONDS[name] += time.perf_counter() - started  # type: ignore[assignment]
        return result

    setattr(owner, name, clocked)


def overhead(datasets: Path, folder: Path) -> None:
    """One checkpoint interval. Clocks inside the run keep the machine's drift out of the share."""
    clock(Trainer, "train_step")
    clock(trainer, "loss_sums")
    clock(Trainer, "fit")
    clock(NonFatal, "log")
    settings = ["train.device=cpu", "data.validation.tokens=20480"]
    report = gpt.train("cpu-small", datasets, run_dir=folder, overrides=settings, stop_after=100)
    rest = SECONDS["fit"] - SECONDS["train_step"] - SECONDS["loss_sums"]
    print(f"logging, data and checkpoints: {rest / SECONDS['train_step']:.1%} of the steps' time")
    print(f"the live report and TensorBoard: {SECONDS['log'] / SECONDS['train_step']:.2%} of it")
    ratio = 20_480 / SECONDS["loss_sums"] / (report.tokens / SECONDS["train_step"])
    print(f"evaluation: {ratio:.2f} times the training rate")


def growth(datasets: Path, folder: Path) -> None:
    for tokens in (4096, 40_960):
        data = datasets / "builtin-gpt2"
        _, peak = gptlab("eval", folder / "run", data, "--start=0", f"--tokens={tokens}")
        print(f"evaluating {tokens:,} tokens: {peak:.0f} MiB")

    (folder / "sparse").mkdir()
    shutil.copy(datasets / "builtin-gpt2" / VALIDATION_FILE, folder / "sparse")
    for tokens in (10**9, 10**10):
        with token_writer(folder / "sparse" / TRAIN_FILE) as file:
            file.seek(2 * tokens - 2, os.SEEK_CUR)
            file.write(bytes(2))
        options = [
            "--set=data.dataset=sparse",
            "--set=data.validation.tokens=256",
            "--stop-after=1",
        ]
        seconds, peak = gptlab(
            "train", "cpu-small", folder, *options, f"--run-dir={folder}/{tokens}"
        )
        print(f"one step on a file of {tokens:,} tokens: {seconds:.1f} s, {peak:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        overhead(Path(sys.argv[1]), Path(temporary, "run"))
        growth(Path(sys.argv[1]), Path(temporary))
