"""A whole run: check what can be checked, resume if there is a checkpoint, train, and report."""

import os
import platform
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import gpt
from gpt.config import Config
from gpt.config.loading import Setting, build_config
from gpt.data.batches import batch_at
from gpt.data.dataset import TokenData, check_held_out, find_dataset, open_dataset
from gpt.errors import UserError
from gpt.inference.held_out import HeldOutLoss
from gpt.model.build import construct
from gpt.model.size import count_active_parameters, flops_per_token, has_only_our_parts
from gpt.parts.checks.causality import leak_after_training
from gpt.parts.provenance import checkout
from gpt.parts.trust import remember
from gpt.records.checkpoint import newest_manifest
from gpt.records.code_folder import Snapshot
from gpt.records.report import LOCAL_DATASET, Experiment, RunReport, Status
from gpt.records.run_folder import RunFolder
from gpt.training.devices.microbatch import microbatch_size, rank_share
from gpt.training.devices.world import World
from gpt.training.loop.bursts import Run, held_out_loss, run_steps, save_checkpoint
from gpt.training.loop.compile_check import CompilerFault, check_gradients
from gpt.training.loop.divergence import DivergenceWatch
from gpt.training.loop.signals import SIDE_BY_SIDE, stop_requests
from gpt.training.loop.step import Trainer, explain_failures
from gpt.training.plan import Plan
from gpt.training.preflight import experiment_of
from gpt.training.rates import remember_rate
from gpt.training.recipe import Recipe, Resolver, own_ancestor
from gpt.training.saving.resume import find_resume_point, finished_report, restore, saved_seed
from gpt.training.saving.tracking import track
from gpt.training.saving.writer import RunWriter, claim_folder
from gpt.training.vetting import check_parts, describe_code, take_snapshot

CHECKED_SEQUENCES, CHECKED_LENGTH = 8, 256


def train(
    settings: list[Setting],
    datasets: Path,
    folder: RunFolder,
    world: World,
    *,
    stop_after: int | None = None,
    trust_code: bool = False,
) -> RunReport:
    job = _resolve(settings, datasets, folder, world, trust_code)
    config = job.experiment.config
    world = world.for_run(job.plan)
    _check_machines_agree(job.experiment, world)
    if report := finished_report(folder, job.experiment, world):
        world.say(f"{folder.path} is finished, so nothing was changed.")
        return report
    if not any(world.gather(bool(folder.checkpoints()))):
        check_held_out(job.data)

    last_step = job.plan.steps if stop_after is None else min(stop_after, job.plan.steps)
    with (
        claim_folder(folder, job.snapshot, world) as writer,
        explain_failures(config, world, bool(job.experiment.fixed_microbatch)),
    ):
        remember(job.recipe.code)
        try:
            return _attempt(job, folder, writer, world, last_step)
        except CompilerFault as fault:
            if config.train.compile is True:
                raise UserError(
                    f"train.compile is true, but {fault}. Add --set train.compile=false, or try "
                    "another version of torch."
                ) from fault
            world = replace(world, device=world.device.eager(str(fault)))
        world.device.release_memory()
        return _attempt(job, folder, writer, world, last_step)


@dataclass(frozen=True)
class Job:
    """A run with nothing left to decide."""

    recipe: Recipe
    plan: Plan
    data: TokenData
    experiment: Experiment
    snapshot: Snapshot
    began: float
    """By `time.monotonic`."""


def _resolve(
    settings: list[Setting], datasets: Path, folder: RunFolder, world: World, trust_code: bool
) -> Job:
    config, ancestor, began = build_config(settings), None, time.monotonic()
    settings = [*settings, *world.agree(lambda: _own_data(config, datasets, folder))]
    if config.train.init_from:
        ancestor = next(filter(None, world.gather(world.agree(lambda: own_ancestor(folder)))), None)

    def resolve() -> Job:
        recipe = Resolver(trust_code).resolve(settings, ancestor)
        plan, source = Plan.of(recipe.config), checkout()
        microbatch = microbatch_size(recipe.config, world.size, world.device)
        for remark in check_parts(recipe.config):
            world.say(remark)
        record = describe_code(recipe.config, recipe.code, source)
        data = open_dataset(recipe.config, datasets, plan.tokens)
        experiment = experiment_of(recipe, data, record, microbatch)
        return Job(recipe, plan, data, experiment, take_snapshot(recipe.code, source), began)

    return world.agree(resolve)


def _attempt(
    job: Job, folder: RunFolder, writer: RunWriter, world: World, last_step: int
) -> RunReport:
    """Train from the newest checkpoint, or from the start."""
    experiment, config, plan, data = job.experiment, job.experiment.config, job.plan, job.data
    point = find_resume_point(folder, experiment, writer, world)
    world.agree(lambda: writer.check_room(plan, point.manifest.step if point else 0, last_step))
    world.say(_introduction(config, plan, world))

    if point:
        model = construct(config.model, saved_seed(point, folder, world))
    else:
        model = world.agree(job.recipe.initial_model)
    trainer = Trainer(model, config, world)
    history = restore(trainer, point, folder) if point else []
    watch = DivergenceWatch(config.model.vocab_size, config.train.divergence_patience)
    watch.replay(history)
    if point:
        world.say(f"Resuming from step {len(history):,}")
    if len(history) < last_step:
        if world.device.compiled:
            world.say("Compiling, and checking the compiled gradients. That takes a minute or two")
            batch = batch_at(1, data.train, config, trainer.rows)
            check_gradients(trainer, torch.from_numpy(batch))
        trainer.warm_up()

    run_id = point.manifest.run_id if point else world.launch
    with stop_requests() as stop, track(config, world, folder, run_id, history) as tracker:
        writer.begin(config, history)
        run = Run(run_id, experiment, plan, data, trainer, writer, tracker, watch, stop, history)
        first = run.step
        report = _finish(run, last_step, folder.path.resolve().name)
    if world.local_rank == 0 and report.status != "diverged":
        rates = [metrics.tokens_per_second for metrics in run.history[first:]]
        remember_rate(config, world.device.name, world.size, rates, time.monotonic() - job.began)
    return report


def _own_data(config: Config, datasets: Path, folder: RunFolder) -> list[Setting]:
    """An uploaded run does not name its local dataset, so that is found by its tokens."""
    if config.data.dataset != LOCAL_DATASET or (datasets / LOCAL_DATASET).exists():
        return []
    earlier = newest_manifest(folder)
    if not earlier or not (name := find_dataset(datasets, earlier.fingerprints)):
        raise UserError(
            "This config was published without the name of its dataset. Name the same data with "
            "--set data.dataset=NAME."
        )
    return [Setting("data.dataset", name, str(datasets))]


def _check_machines_agree(experiment: Experiment, world: World) -> None:
    first, *others = world.gather(experiment)
    for rank, other in enumerate(others, 1):
        differing = list(first.config.differences(other.config))
        if other.checksums != first.checksums:
            differing.append("the token files")
        if not differing and first.code and other.code and other.code.change_from(first.code):
            differing.append("their code")
        # These decide when ranks talk.
        for key in ("checkpoint_interval", "probe_interval", "divergence_patience"):
            if getattr(first.config.train, key) != getattr(other.config.train, key):
                differing.append(f"train.{key}")
        if differing:
            raise UserError(
                f"Ranks 0 and {rank} differ in {', '.join(differing)}. Give every machine the same "
                "config, code and data."
            )


def _introduction(config: Config, plan: Plan, world: World) -> str:
    device = world.device
    size = microbatch_size(config, world.size, device)
    count = rank_share(config.train, world.size) // size
    lines = [
        *device.notes,
        f"Training {plan.parameters:,} parameters for {plan.steps:,} steps, {plan.tokens:,} tokens",
        f"on {world.size} × {device.name} in {device.precision}, {count} × {size} sequences per "
        "rank and step",
    ]
    return "\n".join(lines)


def _finish(run: Run, last_step: int, name: str) -> RunReport:
    """Train what is left, measure the test loss if that was all, and write the report."""
    resumed = run.step > 0
    if run.step >= last_step:  # --stop-after 0, or a run that was cut off after its last step
        save_checkpoint(run, is_leaving=True)
    interrupted = run_steps(run, last_step)

    val_loss, test = run.val_loss, None
    if run.step == run.plan.steps and not interrupted and not run.watch.diverged_at:
        if val_loss is None and (late := held_out_loss(run, run.data.validation, "validation")):
            val_loss = late.loss  # a signal had cut it short
        _check_trained(run)
        test = held_out_loss(run, run.data.test, "test")
        if test:
            run.watch.conclude(run.step, test.loss)
        if run.watch.diverged_at:
            test = None

    report = _report(run, name, val_loss, test, resumed)
    run.trainer.world.agree(lambda: run.writer.finish(report, run.history))
    run.tracker.finish(report)
    return report


def _check_trained(run: Run) -> None:
    model, world = run.trainer.model, run.trainer.world
    if has_only_our_parts(model.config):
        return
    length = min(model.config.context_length, CHECKED_LENGTH)
    count = min(CHECKED_SEQUENCES, run.data.held_out.count_sequences(length, run.data.test))
    text = run.data.held_out.sequences(np.arange(count), length, run.data.test.start)
    ids = torch.from_numpy(text[:, :-1]).to(model.device)
    if leak := next(filter(None, world.gather(leak_after_training(model, ids))), None):
        raise UserError(f"The run gets no test loss. {leak}")


def _report(
    run: Run, name: str, val_loss: float | None, test: HeldOutLoss | None, resumed: bool
) -> RunReport:
    world = run.trainer.world
    status: Status = "diverged" if run.watch.diverged_at else "completed" if test else "stopped"
    tokens = run.step * run.plan.tokens_per_step
    rate = tokens / run.seconds if run.seconds else None
    return RunReport(
        **dict(run.experiment),
        name=name,
        status=status,
        steps=run.step,
        planned_steps=run.plan.steps,
        skipped_steps=sum(metrics.skipped for metrics in run.history),
        diverged_at=run.watch.diverged_at,
        tokens=tokens,
        parameters=run.plan.parameters,
        active_parameters=count_active_parameters(run.config.model),
        val_loss=val_loss,
        test_loss=test.loss if test else None,
        test_tokens=test.tokens if test else None,
        train_seconds=run.seconds,
        tokens_per_second=rate,
        mfu=rate and world.device.mfu(rate * flops_per_token(run.config.model) / world.size),
        device=world.device.name,
        ranks=world.size,
        precision=world.device.precision,
        compiled=world.device.compiled,
        microbatch_size=run.trainer.microbatch,
        notes=list(world.device.notes),
        resumed=resumed,
        side_by_side=int(os.environ.get(SIDE_BY_SIDE, 1)),
        versions={
            "gptlab": gpt.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        },
    )
