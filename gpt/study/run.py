"""A whole study: check every arm, run what its decisions call for, and write up what there is."""

from pathlib import Path

from gpt import files
from gpt.console import say
from gpt.errors import UserError
from gpt.study.analysis import analyse
from gpt.study.cost import Work, check_room, describe_study
from gpt.study.cpu_mode import study_mode
from gpt.study.design import Study
from gpt.study.launch import Launcher, share_out, threads_per_rank
from gpt.study.procedure import needed, replay
from gpt.study.results import StudyResult, read_result
from gpt.study.trial_store import TrialStore
from gpt.study.trials import Trial
from gpt.study.write_up import check_output, write_up
from gpt.training.devices.device import choose_device
from gpt.training.preflight import lacks_its_gpu
from gpt.training.signals import stop_requests


def run_study(
    study: Study, datasets: Path, ranks: int, parallel: int, accept_code_change: bool = False
) -> StudyResult:
    store = TrialStore(study, datasets, ranks, is_dry=False, accept_code_change=accept_code_change)
    places = _check(store, parallel)

    def awaited() -> list[Trial]:
        trials = (t for rung in study.rungs.values() for t in needed(replay(study, rung, store)))
        return store.trunks.ready([trial for trial in trials if store.of(trial).is_awaited])

    busy = f"Another study is running in {study.out}. Wait for it, or choose another --out."
    with files.lock(study.out / ".lock", if_taken=busy), stop_requests() as stop:
        say(Work.of(store).summary())
        _keep_code(study)
        Launcher(store, places, stop).run(awaited)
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
    """The same checks, and then what is left to do."""
    store = TrialStore(study, datasets, ranks, is_dry=True, accept_code_change=accept_code_change)
    _check(store, parallel)
    return describe_study(store, parallel, price)


def _check(store: TrialStore, parallel: int) -> list[dict[str, str]]:
    """Returns the places for its runs."""
    check_output(store.study)
    _check_overrides(store.study)
    earlier = read_result(store.study.out)
    store.accepted_changes.update(earlier.accepted_changes if earlier else ())
    store.check_all()
    check_room(store, parallel)
    configs = [cell.config for cell in store.study.cells if not lacks_its_gpu(cell.config)]
    on_gpus = any(choose_device(config.train, ranks=store.ranks).is_cuda for config in configs)
    places = share_out(parallel, store.ranks, on_gpus)
    if on_gpus or not configs or not Work.of(store).tasks:
        return places
    mode = study_mode(store, cores=store.ranks * threads_per_rank(parallel, store.ranks))
    return [place | mode.as_environment() for place in places]


def _check_overrides(study: Study) -> None:
    """Tuned keys name the runs' folders, so no run is there to refuse a change to one of them."""
    if not (earlier := read_result(study.out)):
        return
    arms = [arm for rung in earlier.all_rungs.values() for arm in rung.arms.values()]
    was_tuned = {key for arm in arms for point in arm.grid for key in point.settings}
    is_tuned = {key for cell in study.cells for key in cell.tuned}
    for key in sorted(was_tuned | is_tuned):
        if earlier.overrides.get(key) != study.overrides.get(key):
            was = earlier.overrides.get(key)
            how = f"with --set {key}={was}" if was else f"without --set {key}"
            raise UserError(
                f"{study.out} holds this study as it ran {how}, and its report would be replaced "
                "by one of another grid. Run it as it was, or choose another --out."
            )


def _keep_code(study: Study) -> None:
    """The runs import these copies, so an edit while the study goes on cannot reach them."""
    for trial in (study.trials(cell)[0] for cell in study.cells):
        for name, content in trial.cell.recipe.code.files.items():
            if not (path := trial.code_folder / name).exists():
                with files.writing(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                files.write_whole(path, content)
