"""A whole study: check every arm, run what is missing, and write up what there is."""

import os
import re
from pathlib import Path

from gpt import files
from gpt.console import say
from gpt.data.dataset import check_held_out, open_dataset
from gpt.errors import UserError, check_format
from gpt.records.checkpoint import newest_manifest
from gpt.records.comparison import check_replaceable
from gpt.study.design import Study
from gpt.study.launch import Launcher, is_finished, share_out
from gpt.study.results import FORMAT_VERSION, StudyResult, analyse, best_cell
from gpt.study.write_up import DIFFERENCES_FILE, write_up
from gpt.training.devices.device import choose_device
from gpt.training.devices.microbatch import microbatch_size
from gpt.training.loop.signals import stop_requests
from gpt.training.plan import Plan
from gpt.training.run import resolve
from gpt.training.saving.resume import check_same
from gpt.training.start import initial_model

WHOLE_CONFIG = re.compile(rb"model:\n( .*\n)+data:\n( .*\n)+train:\n( .*\n)+wandb:\n( .*\n)+")


def run_study(study: Study, datasets: Path, ranks: int, parallel: int) -> StudyResult:
    _check_output(study)
    on_gpus = _check_arms(study, datasets, ranks)
    places = share_out(parallel, ranks, on_gpus)
    busy = f"Another study is running in {study.out}. Wait for it, or choose another --out."
    with files.lock(study.out / ".lock", if_taken=busy), stop_requests() as stop:
        planned = study.planned()
        say(f"{len(planned)} runs, of which {sum(map(is_finished, planned))} are finished")
        launcher = Launcher(datasets, ranks, places, stop)
        launcher.run(
            [
                trial
                for cells in study.arms.values()
                for cell in cells
                for trial in study.trials(cell, grid_only=len(cells) > 1)
            ]
        )
        best = [best_cell(study, arm, launcher.crashed) for arm in study.arms]
        launcher.run([trial for cell in best for trial in study.trials(cell)])

        result = analyse(study, launcher.crashed)
        _check_output(study)  # again, as hours may have passed
        write_up(result, study.out)
    return result


def _check_output(study: Study) -> None:
    """Refuse a folder in which the study or one of its runs would cover somebody's own files."""
    check_replaceable(study.out, DIFFERENCES_FILE)
    record = files.peek_json(results := study.out / "study.json")
    if isinstance(record.get("format"), int):
        check_format(results, record["format"], FORMAT_VERSION)
    foreign = [] if {"format", "arms"} <= record.keys() else [results]
    for trial in (t for cells in study.arms.values() for c in cells for t in study.trials(c)):
        # Only we write out every setting, in this order. The log belongs to that file.
        if not WHOLE_CONFIG.fullmatch(files.head(trial.config_file)):
            foreign.append(trial.config_file)
            foreign += [trial.log_file] if files.head(trial.log_file) else []
        if not is_finished(trial):
            trial.folder.check_is_ours("choose another --out")
    files.refuse_foreign(filter(os.path.lexists, foreign), "choose another --out")


def _check_arms(study: Study, datasets: Path, ranks: int) -> bool:
    """Refuse now what any run would refuse later. Returns whether some run needs a GPU."""
    on_gpus = False
    for cell in (cell for cells in study.arms.values() for cell in cells):
        try:
            plan = Plan.of(cell.config)
            device = choose_device(cell.config.train, ranks=ranks)
            microbatch_size(cell.config, ranks, device)
            on_gpus |= device.is_cuda
            data = open_dataset(cell.config, datasets, plan.tokens)
            if cell.config.train.init_from:
                initial_model(cell.config)
        except UserError as error:
            raise UserError(f"Arm {cell.arm}: {error}") from error
        for trial in study.trials(cell):
            if earlier := trial.folder.report() or newest_manifest(trial.folder):
                remedy = "or rename the arm, or choose another --out"
                check_same(earlier, resolve(trial.config, plan, data), trial.folder, remedy)
            else:
                check_held_out(data)
    return on_gpus
