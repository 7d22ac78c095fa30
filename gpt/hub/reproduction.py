"""The recipe and the command that repeat a run, and what they lack to do so."""

import math
from pathlib import Path
from typing import Any

from gpt.config import Config
from gpt.config.choice import NETWORK_KINDS
from gpt.data.builtin import BUILTIN_DATASETS
from gpt.hub.privacy import part_options
from gpt.hub_client import HUB_ID
from gpt.inference.loading import LoadedModel
from gpt.optim.schedule import Schedule
from gpt.parts.extract import PARTS_FILE
from gpt.records.checkpoint import Manifest
from gpt.records.code_folder import CODE_FOLDER, DIFF_FILE
from gpt.records.local_paths import LOCAL_PATH
from gpt.records.metrics import StepMetrics
from gpt.records.run_record import LOCAL_MODEL

RECIPE = "recipe.yaml"


def standalone_config(loaded: LoadedModel, run: Manifest, history: list[StepMetrics]) -> Config:
    """Drop `branch_from` if training from step 1 would repeat the parent's steps exactly."""
    has_own_schedule = run.code and "schedule" in run.code.own_kinds  # its code is not run here
    if not run.start or not run.start.is_branch or has_own_schedule:
        return run.config
    schedule = Schedule.of(run.config.model_copy(update={"model": loaded.model.config}))
    if _had_these_rates(history, run.start.step or 0, schedule):
        return run.config.updated(train={"branch_from": None})
    return run.config


def _had_these_rates(history: list[StepMetrics], branch_step: int, schedule: Schedule) -> bool:
    """Whether the parent's steps had this schedule's learning rates. Nothing else can differ."""
    own = next((m for m in history[branch_step:] if schedule.lr_factor(m.step)), None)
    if own is None:
        return False
    # A step of the branch's own shows the peaks of its other rates, which are logged to 6 digits.
    peaks = {
        k: rate / schedule.lr_factor(own.step) for k, rate in (own.learning_rates or {}).items()
    }
    for metrics in history[:branch_step]:
        factor = schedule.lr_factor(metrics.step)
        rates = metrics.learning_rates or {}
        if metrics.learning_rate != schedule.train.learning_rate * factor:
            return False
        if rates.keys() != peaks.keys():
            return False
        if not all(math.isclose(rates[k], peaks[k] * factor, rel_tol=2e-5) for k in peaks):
            return False
    return True


def recipe_of(config: Config, export: Path) -> dict[str, Any]:
    recipe = config.model_dump(exclude={"wandb", "imports"})
    if (export / PARTS_FILE).exists():
        recipe["imports"] = [PARTS_FILE]
    return recipe


def command_of(loaded: LoadedModel, run: Manifest, export: Path) -> str:
    report = loaded.run_report()
    train = run.config.train
    words = ["uv run"]
    if report and report.ranks > 1:
        words.append(f"torchrun --nproc_per_node={report.ranks}")
    words.append(f"ddp_train.py {RECIPE} datasets")
    if run.step != loaded.planned_steps:
        words.append(f"--stop-after {run.step}")
    # What `auto` chooses differs from machine to machine. Before format 3 only a report says it.
    pins_precision = "CPU" in report.device if report else run.format >= 3
    if train.precision == "auto" and pins_precision:
        words.append(f"--set train.precision={(report or run).precision}")
    if train.microbatch_size == "auto" and report and report.microbatch_size:
        words.append(f"--set train.microbatch_size={report.microbatch_size}")
    if (export / PARTS_FILE).exists():
        words.append("--trust-code")
    return " ".join(words)


def missing_from_recipe(loaded: LoadedModel, run: Manifest, export: Path) -> list[str]:
    """`run` is the public record. Each item is Markdown."""
    missing = []
    train = run.config.train
    for number, name in enumerate(run.config.data.weights, 1):
        if name not in BUILTIN_DATASETS and not HUB_ID.fullmatch(name):
            place = f"number {number} in " if len(run.config.data.weights) > 1 else ""
            missing.append(f"The author's own dataset, which is {place}`data.dataset`.")
    if train.branch_from:
        missing.append(
            "The checkpoint that the run branched from, which is `train.branch_from`. The steps "
            "before the branch may have had other learning rates than the recipe gives them."
        )
    elif train.init_from == LOCAL_MODEL:
        missing.append("The model that the run started from, which is `train.init_from`.")
    own_kinds = run.code.own_kinds if run.code else []
    missing += [f"The author's own {kind}." for kind in own_kinds if kind not in NETWORK_KINDS]
    for key, value in part_options(run).items():
        if LOCAL_PATH in repr(value):
            missing.append(f"The author's files in `{key}`, whose paths are now `{LOCAL_PATH}`.")
    parts = export / PARTS_FILE
    if parts.exists() and LOCAL_PATH in parts.read_text("utf-8"):
        missing.append(f"The paths in the author's code, which are `{LOCAL_PATH}` in {PARTS_FILE}.")
    if (loaded.folder / CODE_FOLDER / DIFF_FILE).exists():
        missing.append("The author's uncommitted changes to gptlab.")
    if run.code and run.code.inputs:
        missing.append("The files or environment variables that the author's code reads.")
    if run.code_changes:
        missing.append(f"The earlier code, which trained up to step {run.code_changes[-1].step:,}.")
    return missing
