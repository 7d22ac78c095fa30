"""A whole study: check every arm, run what its decisions call for, and write up the results."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpt import files
from gpt.config import Config
from gpt.console import say
from gpt.errors import UserError
from gpt.records.run_folder import config_text
from gpt.study.analysis import analyse
from gpt.study.cost import RemainingWork, describe_study
from gpt.study.cpu_mode import study_mode
from gpt.study.design import Study
from gpt.study.launch import Launcher, LocalLauncher
from gpt.study.procedure import replay
from gpt.study.results import StudyResult, read_result
from gpt.study.trial_store import TrialStore
from gpt.study.trials import Trial, join_names
from gpt.study.write_up import check_output, write_up
from gpt.training.devices.device import choose_device
from gpt.training.preflight import lacks_its_gpu
from gpt.training.signals import stop_requests

WANDB_JOB_TYPE_LENGTH = 64


def run_study(
    study: Study, datasets: Path, ranks: int, parallel: int, accept_code_change: bool = False
) -> StudyResult:
    store = TrialStore(study, datasets, ranks, is_dry=False, accept_code_change=accept_code_change)
    work = _check(store, parallel)
    launcher = _local_launcher(work, parallel)
    busy = f"Another study is running in {study.out}. Wait for it, or choose another --out."
    with files.lock(study.out / ".lock", if_taken=busy), stop_requests() as stop_requested:
        say(work.summary())
        _copy_code(study)
        run_trials(store, launcher, stop_requested)
        result = analyse(study, store)
        result.accepted_changes = sorted(store.accepted_changes)
        check_output(study)  # again, as hours may have passed
        write_up(result, study.out)
    return result


def dry_run(
    study: Study,
    datasets: Path,
    ranks: int,
    parallel: int,
    price: float | None,
    accept_code_change: bool = False,
) -> dict[str, str]:
    """Make the same checks as `run_study`, and describe what is left to do."""
    store = TrialStore(study, datasets, ranks, is_dry=True, accept_code_change=accept_code_change)
    work = _check(store, parallel)
    _local_launcher(work, parallel)  # for its checks
    return describe_study(work, parallel, price)


def run_trials(store: TrialStore, launcher: Launcher, stop_requested: Callable[[], bool]) -> None:
    """Keep the launcher busy until the study needs no more runs, or the user stops it."""
    running: list[Trial] = []
    waiting = _ready_trials(store)
    try:
        while (waiting or running) and not stop_requested():
            while waiting and launcher.has_room() and not stop_requested():
                trial = waiting.pop(0)
                launcher.start(trial, _prepare_run(store, trial))
                running.append(trial)
            for trial in list(running):
                exit_status = launcher.poll(trial)
                if exit_status is not None:
                    running.remove(trial)
                    store.record(trial, was_stopped=stop_requested())
                    ending = _describe_ending(store, trial, exit_status)
                    # Each outcome can change which runs are needed.
                    waiting = [other for other in _ready_trials(store) if other not in running]
                    say(f"{trial.name}: {ending}  [{len(waiting) + len(running)} to go, so far]")
            time.sleep(0.02)
    finally:
        launcher.stop()
    for trial in running:
        store.record(trial, was_stopped=True)


def _check(store: TrialStore, parallel: int) -> RemainingWork:
    check_output(store.study)
    earlier = read_result(store.study.out)
    if earlier:
        _check_overrides(store.study, earlier)
        store.accepted_changes.update(earlier.accepted_changes)
    store.check_all()
    work = RemainingWork(store)
    work.check_disk(parallel)
    return work


def _check_overrides(study: Study, earlier: StudyResult) -> None:
    """Another value for a tuned key leads to new run folders, so no old run would refuse it."""
    was_tuned = {key for point in earlier.grid_points for key in point.settings}
    is_tuned = {key for variant in study.variants for key in variant.tuned}
    for key in sorted(was_tuned | is_tuned):
        was = earlier.overrides.get(key)
        if was != study.overrides.get(key):
            how = f"with --set {key}={was}" if was else f"without --set {key}"
            raise UserError(
                f"{study.out} holds this study as it ran {how}, and its report would be replaced "
                "by one of another grid. Run it as it was, or choose another --out."
            )


def _local_launcher(work: RemainingWork, parallel: int) -> Launcher:
    store = work.store
    configs = [v.config for v in store.study.variants if not lacks_its_gpu(v.config)]
    on_gpus = any(choose_device(config.train, ranks=store.ranks).is_cuda for config in configs)
    launcher = LocalLauncher(parallel, store.ranks, on_gpus)
    if configs and work.tasks and not on_gpus:
        mode = study_mode(store, cores=store.ranks * launcher.threads_per_rank)
        launcher.environment |= mode.as_environment()
    return launcher


def _copy_code(study: Study) -> None:
    """The runs import these copies, so an edit while the study goes on cannot reach them."""
    for variant in study.variants:
        for name, content in variant.spec.code.files.items():
            path = variant.code_folder(study.out) / name
            if not path.exists():
                with files.writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                files.write_whole(path, content)


def _ready_trials(store: TrialStore) -> list[Trial]:
    states = [replay(store.study, rung, store) for rung in store.study.rungs.values()]
    needed = [trial for state in states for trial in state.needed_trials()]
    return store.trunks.ready([trial for trial in needed if store.of(trial).is_awaited])


def _prepare_run(store: TrialStore, trial: Trial) -> list[str]:
    """Write the run's config, and return the arguments for `gptlab` that train it."""
    folder = trial.folder.path.absolute()
    config_file = trial.config_file.absolute()
    folder.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(config_file, config_text(_run_config(store, trial)))
    arguments = ["train", str(config_file), str(store.datasets.absolute()), f"--run-dir={folder}"]
    if store.study.loader.trust_code:
        arguments.append("--trust-code")
    if store.accepted_changes:  # the store still refuses any other change, once the run ends
        arguments.append("--accept-code-change")
    return arguments


def _run_config(store: TrialStore, trial: Trial) -> Config:
    variant = trial.variant
    wandb = variant.config.wandb
    names = {
        "name": join_names(wandb.name, trial.name),
        "group": wandb.group or join_names(store.study.name, variant.rung),
        "job_type": wandb.job_type or variant.arm[:WANDB_JOB_TYPE_LENGTH],
    }
    train = {
        "seed": trial.seed,
        "branch_from": store.trunks.branch_point(trial, store),
        "keep_steps": store.trunks.kept_steps(variant),
    }
    config = variant.config.updated(train=train, wandb=names if wandb.project else {})
    code_folder = variant.code_folder(trial.out).resolve()
    code = os.path.relpath(code_folder, trial.folder.path.parent.resolve())
    imports = tuple(f"{code}/{file}" for file in variant.spec.code.imports)
    return config.model_copy(update={"imports": imports})


def _describe_ending(store: TrialStore, trial: Trial, exit_status: int) -> str:
    """If a crashed run's log gives no cause, this also adds one to the log."""
    outcome = store.of(trial)
    if outcome.test_loss is not None:
        return f"test loss {outcome.test_loss:.4f}"
    if outcome.status != "crashed":
        return outcome.status
    for line in trial.log_file.read_text("utf-8", "replace").splitlines():
        if line.startswith("Error:"):
            return f"crashed; see {trial.log_file}. {line}"
    if exit_status == -signal.SIGKILL:
        cause = "Its process was killed, which the system does when memory runs out."
    elif exit_status < 0:
        number = -exit_status
        cause = f"Its process was ended by signal {number} ({signal.strsignal(number)})."
    else:
        cause = f"Its process exited with status {exit_status} before the run was finished."
    with suppress(OSError), trial.log_file.open("a") as log:  # the disk may be full
        log.write(f"{cause}\n")
    return f"crashed; see {trial.log_file}. {cause}"
