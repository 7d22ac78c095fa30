"""A whole run: resolve, build, resume, fit, test and report. Every rank runs all of this."""

import time
from dataclasses import replace
from pathlib import Path

from gpt.config.loading import Setting
from gpt.data.batches import BatchReader
from gpt.data.dataset import TokenData, repeats
from gpt.errors import UserError
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.training.callbacks import Callback, Divergence, Probes
from gpt.training.checkpointing.checkpointer import Checkpointer, open_checkpointer
from gpt.training.code_check import CodeGuard
from gpt.training.compile_check import CompilerFault, SkippedStepCheck, check_compiled_step
from gpt.training.devices.failures import explain_failures
from gpt.training.devices.microbatch import microbatch_size, rows_per_rank
from gpt.training.devices.world import World
from gpt.training.final_report import make_report, run_tests
from gpt.training.loggers import open_loggers
from gpt.training.part_checks import optimizer_process_group
from gpt.training.rates import remember_rate
from gpt.training.signals import stop_requests
from gpt.training.spec import RunSpec
from gpt.training.startup import choose_precision, finished_report, open_run, resolve_and_check
from gpt.training.trainer import Trainer


def train(
    settings: list[Setting],
    datasets: Path,
    folder: RunFolder,
    world: World,
    *,
    stop_after: int | None = None,
    trust_code: bool = False,
    accept_code_change: bool = False,
) -> RunReport:
    """Train a new run in `folder`, or carry on with the one that is there."""
    started = time.monotonic()
    guard = CodeGuard(datasets, accept_code_change)
    spec = resolve_and_check(settings, datasets, folder, world, trust_code)
    world = choose_precision(spec, folder, world)
    data, record = open_run(spec, datasets, folder, world)

    report = finished_report(spec, record, folder, world, guard)
    if report:
        world.say(f"{folder.path} is finished, so nothing was changed.")
        return report

    last_step = spec.schedule.steps if stop_after is None else min(stop_after, spec.schedule.steps)
    with (
        optimizer_process_group(spec.config, world),
        open_checkpointer(spec, record, folder, world, guard) as checkpointer,
        explain_failures(spec.config, world, bool(record.fixed_microbatch)),
    ):
        # If the compiled step turns out to be wrong, training starts again without the compiler.
        try:
            return _train(spec, data, checkpointer, world, last_step, started)
        except CompilerFault as fault:
            world = _without_compiler(spec, world, fault)
        world.device.release_memory()
        return _train(spec, data, checkpointer, world, last_step, started)


def _train(
    spec: RunSpec,
    data: TokenData,
    checkpointer: Checkpointer,
    world: World,
    last_step: int,
    started: float,
) -> RunReport:
    # Build.
    point = checkpointer.find_resume_point(last_step)
    world.say(_introduction(spec, data, world))
    model = checkpointer.empty_model(point) if point else world.run_on_all_ranks(spec.initial_model)
    trainer = Trainer(model, spec, world)
    reader = BatchReader(data, spec.config, world.rank, world.size)
    trainer.callbacks += _callbacks(spec, reader, checkpointer, world)

    # Resume.
    if point:
        checkpointer.restore(trainer, point)
    first_step = trainer.step
    if first_step < last_step:
        check_compiled_step(trainer, reader)
        trainer.settle_ddp_buckets()

    with stop_requests() as stop_requested:
        trainer.stop_requested = stop_requested
        checkpointer.begin(trainer, last_step)
        with open_loggers(trainer, data, checkpointer) as loggers:
            trainer.callbacks += loggers

            # Fit, test and report.
            trainer.fit(reader, checkpointer, last_step)
            tests = run_tests(trainer, data, checkpointer.watch)
            report = make_report(trainer, data, checkpointer, tests)
            checkpointer.finish(report, trainer.history)
            for callback in trainer.callbacks:
                callback.after_run(report)

    if world.local_rank == 0 and report.status != "diverged":  # for later dry runs' estimates
        rates = [metrics.tokens_per_second for metrics in trainer.history[first_step:]]
        remember_rate(spec.config, world.device.name, world.size, rates, time.monotonic() - started)
    return report


def _callbacks(
    spec: RunSpec, reader: BatchReader, checkpointer: Checkpointer, world: World
) -> list[Callback]:
    """These run on every rank. SkippedStepCheck has to come before Divergence."""
    callbacks: list[Callback] = []
    if world.device.compiled:
        callbacks.append(SkippedStepCheck(reader, checkpointer))
    if spec.config.train.probe_interval:
        callbacks.append(Probes(reader, spec.config.train.probe_interval))
    callbacks.append(Divergence(checkpointer.watch, reader.data.validation))
    callbacks.append(checkpointer.writer)  # it appends to metrics.jsonl
    return callbacks


def _without_compiler(spec: RunSpec, world: World, fault: CompilerFault) -> World:
    if spec.config.train.compile is True:
        raise UserError(
            f"train.compile is true, but {fault}. Add --set train.compile=false, or try another "
            "version of torch."
        ) from fault
    return replace(world, device=world.device.eager(str(fault)))


def _introduction(spec: RunSpec, data: TokenData, world: World) -> str:
    config, schedule, device = spec.config, spec.schedule, world.device
    size = microbatch_size(config, world.size, device)
    count = rows_per_rank(config.train, world.size) // size
    lines = [
        *repeats(data, config, schedule.tokens),
        *device.notes,
        f"Training {schedule.parameters:,} parameters for {schedule.steps:,} steps, "
        f"{schedule.tokens:,} tokens",
        f"on {world.size} × {device.name} in {device.precision}, {count} × {size} sequences per "
        "rank and step",
    ]
    return "\n".join(lines)
