"""One precision and one compile mode for all of a study's runs, so that its arms compare."""

from gpt.console import say
from gpt.errors import UserError
from gpt.optim.schedule import Schedule
from gpt.parts.checks.bf16 import bf16_obstacle
from gpt.records.checkpoint import newest_manifest
from gpt.records.report import RunReport
from gpt.study.design import Study
from gpt.study.trial_store import TrialStore
from gpt.training.devices import cpu
from gpt.training.devices.cpu import CpuMode


def study_mode(store: TrialStore, cores: int) -> CpuMode:
    """What `auto` means for the study's runs on a CPU. Its first runs decide for the later ones.

    `cores` are those that one run gets.
    """
    folders = [trial.folder for trial in store.outcomes]
    records = [folder.report() or newest_manifest(folder) for folder in folders]
    begun = [record for record in records if record]

    precisions = {run.precision for run in begun if run.config.train.precision == "auto"}
    if precisions == {"bf16"}:
        precision = "bf16"
        _check_bf16_still_works(store.study)
    else:
        precision = "fp32" if precisions else _fastest_precision(store.study)

    reports = [run for run in begun if isinstance(run, RunReport)]
    compiled = [report.compiled for report in reports if report.config.train.compile == "auto"]
    return CpuMode(precision, any(compiled) if compiled else _compiling_pays(store.study, cores))


def _fastest_precision(study: Study) -> str:
    precision = cpu.fastest_precision(Schedule.of(variant.config) for variant in study.variants)
    obstacle = _obstacle(study) if precision == "bf16" else None
    if obstacle:
        say(f"The study runs in fp32, which is slower: {obstacle}.")
    return "fp32" if obstacle else precision


def _check_bf16_still_works(study: Study) -> None:
    obstacle = _obstacle(study) if cpu.has_bf16() else "this CPU lacks that"
    if obstacle:
        raise UserError(
            f"The study in {study.out} began in bf16, but {obstacle}. Runs in fp32 would not "
            "compare with its others. To start again in fp32, choose another --out."
        )


def _obstacle(study: Study) -> str | None:
    for variant in study.variants:
        obstacle = variant.config.train.precision == "auto" and bf16_obstacle(variant.config.model)
        if obstacle:
            return f"in arm {variant.name}, {obstacle}"
    return None


def _compiling_pays(study: Study, cores: int) -> bool:
    """Counts only the runs that are sure to be needed. An arm's runs share compiled kernels."""
    saved = 0.0
    for rung in study.rungs.values():
        for variants in rung.values():
            tuning_runs = len(variants) * study.file.grid_seeds if len(variants) > 1 else 0
            runs = tuning_runs + study.looks.first
            saved += cpu.seconds_saved_by_compiling(Schedule.of(variants[0].config), cores, runs)
    return saved > 0
