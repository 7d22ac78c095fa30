"""One precision and one compile mode for all of a study's runs, so that its arms compare."""

from gpt.errors import UserError
from gpt.records.checkpoint import newest_manifest
from gpt.records.report import RunReport
from gpt.study.ledger import Ledger
from gpt.training.devices import cpu
from gpt.training.devices.cpu import CpuMode
from gpt.training.plan import Plan


def study_mode(ledger: Ledger, cores: int) -> CpuMode:
    """What `auto` means for its runs on a CPU. Once it has begun, it keeps to that.

    `cores` are those that one run gets.
    """
    folders = [trial.folder for trial in ledger.known_trials]
    records = [folder.report() or newest_manifest(folder) for folder in folders]
    begun = [record for record in records if record]

    precisions = {run.precision for run in begun if run.config.train.precision == "auto"}
    if precisions == {"bf16"} and not cpu.has_bf16():
        raise UserError(
            f"The study in {ledger.study.out} began in bf16, which this CPU lacks, and runs in "
            "fp32 would not compare with those. Carry on where it began, or choose another --out."
        )
    if precisions:
        precision = "bf16" if precisions == {"bf16"} else "fp32"
    else:
        precision = cpu.fastest_precision(Plan.of(cell.config) for cell in ledger.study.cells)

    reports = [run for run in begun if isinstance(run, RunReport)]
    compiled = [report.compiled for report in reports if report.config.train.compile == "auto"]
    return CpuMode(precision, any(compiled) if compiled else _compiling_pays(ledger, cores))


def _compiling_pays(ledger: Ledger, cores: int) -> bool:
    """Over the runs that are sure to be needed. Those of one arm share their kernels."""
    study, saved = ledger.study, 0.0
    for rung in study.rungs.values():
        for cells in rung.values():
            tuning_runs = len(cells) * study.file.grid_seeds if len(cells) > 1 else 0
            runs = tuning_runs + study.looks.first
            saved += cpu.seconds_saved_by_compiling(Plan.of(cells[0].config), cores, runs)
    return saved > 0
