"""A whole study: check every arm, run what is missing, and write up what there is."""

import os
import re
from functools import partial
from pathlib import Path

from gpt import files
from gpt.console import say
from gpt.data.dataset import check_held_out, open_dataset
from gpt.errors import UserError, check_format
from gpt.parts.importer import run_code
from gpt.parts.provenance import Checkout
from gpt.records.checkpoint import newest_manifest
from gpt.records.comparison import check_replaceable
from gpt.records.identity import CodeRecord
from gpt.study.design import Cell, Study, Trial
from gpt.study.launch import Launcher, is_finished, share_out
from gpt.study.results import FORMAT_VERSION, StudyResult, analyse, best_cell
from gpt.study.write_up import DIFFERENCES_FILE, write_up
from gpt.training.devices.device import choose_device
from gpt.training.devices.microbatch import microbatch_size
from gpt.training.loop.signals import stop_requests
from gpt.training.plan import Plan
from gpt.training.run import experiment_of
from gpt.training.saving.resume import check_same
from gpt.training.vetting import check_parts, describe_code, own_choices

WHOLE_CONFIG = re.compile(
    rb"model:\n( .*\n)+data:\n( .*\n)+train:\n( .*\n)+wandb:\n( .*\n)+(imports:.*\n([- ] .*\n)*)?"
)

Records = dict[tuple[str, str], CodeRecord]
"""By arm and point of its grid."""


def run_study(study: Study, datasets: Path, ranks: int, parallel: int) -> StudyResult:
    _check_output(study)
    on_gpus, records = _check_arms(study, datasets, ranks)
    places = share_out(parallel, ranks, on_gpus)
    busy = f"Another study is running in {study.out}. Wait for it, or choose another --out."
    with files.lock(study.out / ".lock", if_taken=busy), stop_requests() as stop:
        planned = study.planned()
        say(f"{len(planned)} runs, of which {sum(map(is_finished, planned))} are finished")
        _keep_code(study)
        launcher = Launcher(
            datasets, ranks, places, stop, partial(_check_ended_run, records), study.trust_code
        )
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
    for trial in (trial for cell in study.cells for trial in study.trials(cell)):
        # Only we write out every setting, in this order. The log belongs to that file.
        if not WHOLE_CONFIG.fullmatch(files.head(trial.config_file)):
            foreign.append(trial.config_file)
            foreign += [trial.log_file] if files.head(trial.log_file) else []
        if not is_finished(trial):
            trial.folder.check_is_ours("choose another --out")
        for name, content in trial.cell.recipe.code.files.items():
            if files.head(trial.code_folder / name, len(content) + 1) != content:
                foreign.append(trial.code_folder / name)
    files.refuse_foreign(filter(os.path.lexists, foreign), "choose another --out")


def _check_arms(study: Study, datasets: Path, ranks: int) -> tuple[bool, Records]:
    """Refuse now what any run would refuse later. The flag says whether some run needs a GPU."""
    on_gpus, records = False, {}
    for cell in study.cells:
        try:
            plan = Plan.of(cell.config)
            device = choose_device(cell.config.train, ranks=ranks)
            microbatch = microbatch_size(cell.config, ranks, device)
            on_gpus |= device.is_cuda
            records[cell.arm, cell.label] = record = _check_code_of(cell)
            data = open_dataset(cell.config, datasets, plan.tokens)
            if cell.config.train.init_from:
                cell.recipe.initial_model()
        except UserError as error:
            raise UserError(f"Arm {cell.arm}: {error}") from error
        for trial in study.trials(cell):
            if earlier := trial.folder.report() or newest_manifest(trial.folder):
                remedy = "or rename the arm, or choose another --out"
                now = experiment_of(trial.config, plan, data, record, microbatch)
                check_same(earlier, now, trial.folder, remedy)
            else:
                check_held_out(data)
    return on_gpus, records


def _check_code_of(cell: Cell) -> CodeRecord:
    for kind, choice in own_choices(cell.config).items():
        if (kind, choice) not in run_code(cell.recipe.code):
            raise UserError(
                f"a study's runs are processes of their own, and the {kind} {choice} could not be "
                "written down for them. Put it in a file, and list that under `imports`."
            )
    for remark in check_parts(cell.config):
        say(f"Arm {cell.arm}: {remark}")
    return describe_code(cell.config, cell.recipe.code, Checkout())


def _keep_code(study: Study) -> None:
    """The runs import these copies, so an edit while the study goes on cannot reach them."""
    for trial in (study.trials(cell)[0] for cell in study.cells):
        for name, content in trial.cell.recipe.code.files.items():
            if not (path := trial.code_folder / name).exists():
                with files.writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                files.write_whole(path, content)


def _check_ended_run(records: Records, trial: Trial) -> None:
    """An edit to gptlab itself, or to a library, does reach them. Such a run must not count."""
    ended = trial.folder.report() or newest_manifest(trial.folder)
    wanted = records[trial.cell.arm, trial.cell.label]
    if ended and ended.code and (change := ended.code.change_from(wanted)):
        aside = files.set_aside(trial.folder.path, "other-code")
        raise UserError(
            f"The code changed while the study ran. In {trial.name}, {change}. That run is set "
            f"aside as {aside}. Change it back and run the same command, or choose another --out."
        )
