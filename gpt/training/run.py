"""A whole run: check what can be checked, resume if there is a checkpoint, train, and report."""

import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from gpt.config import Config
from gpt.config.choice import PART_KEYS
from gpt.config.loading import MIXTURE_KEY, Setting, build_config
from gpt.data.dataset import TokenData, find_dataset, repeats
from gpt.errors import UserError
from gpt.model.build import construct
from gpt.optim.schedule import Schedule
from gpt.parts.provenance import Checkout, checkout
from gpt.parts.trust import remember
from gpt.records.checkpoint import newest_manifest
from gpt.records.code_folder import Snapshot
from gpt.records.divergence import DivergenceWatch
from gpt.records.identity import CodeChange
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import LOCAL_DATASET, RunRecord
from gpt.training.branching import check_branch
from gpt.training.bursts import Run, save_checkpoint
from gpt.training.checkpointing.resume import (
    OWN_FOLDER,
    ResumePoint,
    find_resume_point,
    finished_report,
    on_reader,
    restore_optimizer,
    restore_weights,
    saved_history,
    saved_seed,
)
from gpt.training.checkpointing.writer import RunWriter, claim_folder
from gpt.training.code_check import BRANCH_KINDS, Change, code_change
from gpt.training.code_identity import (
    OTHER_LOGITS,
    CodeDifference,
    describe_code,
    late_inputs,
    source_difference,
    take_snapshot,
)
from gpt.training.compile_check import CompilerFault, check_gradients
from gpt.training.devices.microbatch import microbatch_size, rank_share
from gpt.training.devices.world import World
from gpt.training.ending import Launch, earlier_scores, finish
from gpt.training.head_start import fetch_while_compiling
from gpt.training.loggers.console import track
from gpt.training.parents import own_parent
from gpt.training.part_checks import (
    check_kept_steps,
    check_parts,
    optimizers_group,
    warnings_on_parts,
)
from gpt.training.preflight import experiment_of
from gpt.training.rates import remember_rate
from gpt.training.signals import stop_requests
from gpt.training.spec import Resolver, RunSpec
from gpt.training.trainer import Trainer, explain_failures
from gpt.training.unread_settings import check_shipped_parts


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
    began, source = time.monotonic(), checkout()
    recipe = _resolve(settings, datasets, folder, world, trust_code)
    world = world.for_run(Schedule.of(recipe.config), _earlier_precision(folder, recipe))
    with optimizers_group(recipe.config, world):
        fetch_while_compiling(recipe.config, datasets, world)
    job = world.run_on_all_ranks(
        lambda: _open_job(recipe, source, datasets, world, began, accept_code_change)
    )
    config = job.experiment.config
    _check_machines_agree(job.experiment, world)
    report = finished_report(folder, job.experiment, world)
    world.run_on_all_ranks(lambda: _check_code(job, folder, world, is_finished=bool(report)))
    if report:
        world.say(f"{folder.path} is finished, so nothing was changed.")
        return report
    if not any(world.gather(bool(folder.checkpoints()))) and not job.recipe.trunk:
        world.run_on_all_ranks(lambda: job.recipe.check_data(job.data))

    last_step = job.plan.steps if stop_after is None else min(stop_after, job.plan.steps)
    with (
        optimizers_group(config, world),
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

    recipe: RunSpec
    plan: Schedule
    data: TokenData
    experiment: RunRecord
    snapshot: Snapshot
    began: float
    """By `time.monotonic`."""
    datasets: Path
    accepts_code_change: bool

    def note_late_inputs(self) -> None:
        record = self.experiment.code
        if record:
            record.inputs |= late_inputs(record, self.recipe.config, self.recipe.code)


def _resolve(
    settings: list[Setting], datasets: Path, folder: RunFolder, world: World, trust_code: bool
) -> RunSpec:
    config, ancestor = build_config(settings), None
    settings = [*settings, *world.run_on_all_ranks(lambda: _own_data(config, datasets, folder))]
    if config.train.parent:
        ancestor = next(
            filter(None, world.gather(world.run_on_all_ranks(lambda: own_parent(folder)))), None
        )

    def resolve() -> RunSpec:
        recipe = Resolver(trust_code).resolve(settings, ancestor)
        rank_share(recipe.config.train, world.size)
        check_kept_steps(recipe.config, recipe.trunk.manifest.step if recipe.trunk else 0)
        if is_new:
            check_shipped_parts(recipe.config, settings)
        return recipe

    is_new = not any(world.gather(bool(folder.checkpoints())))
    recipe = world.run_on_all_ranks(resolve)
    check_parts(recipe.config, recipe.code, world, is_new=is_new)
    for remark in world.run_on_all_ranks(lambda: list(warnings_on_parts(recipe.config))):
        world.say(remark)
    return recipe


def _earlier_precision(folder: RunFolder, recipe: RunSpec) -> str | None:
    """That of the checkpoint from which the run resumes or branches."""
    earlier = newest_manifest(folder) or (recipe.trunk and recipe.trunk.manifest)
    return earlier.precision if earlier else None


def _open_job(
    recipe: RunSpec, source: Checkout, datasets: Path, world: World, began: float, accepts: bool
) -> Job:
    record = describe_code(recipe.config, recipe.code, source)
    data = recipe.open_data(datasets)
    microbatch = microbatch_size(recipe.config, world.size, world.device)
    experiment = experiment_of(recipe, data, record, microbatch)
    experiment.precision = world.device.precision
    for remark in check_branch(experiment, recipe.trunk) if recipe.trunk else ():
        world.say(remark)
    snapshot = take_snapshot(recipe.code, source)
    return Job(
        recipe, Schedule.of(recipe.config), data, experiment, snapshot, began, datasets, accepts
    )


def _check_code(job: Job, folder: RunFolder, world: World, *, is_finished: bool) -> None:
    """Before anything is written. A run that goes on has its logits checked as it is restored."""
    check_logits = is_finished and world.local_rank == 0
    change = code_change(folder, job.experiment, job.recipe, check_logits=check_logits)
    if change and not job.accepts_code_change:
        raise change.refusal(job.datasets, OWN_FOLDER)
    if change and is_finished:
        world.say(f"The result is from before the change to {', '.join(change.difference.names)}.")


def _restore(
    job: Job, point: ResumePoint, writer: RunWriter, world: World, *, is_branching: bool
) -> Trainer:
    """Refuse a checkpoint that other code has written, or record that the user accepts it."""
    experiment, earlier, code = job.experiment, point.manifest, job.recipe.code

    def refuse_unless_accepted(difference: CodeDifference | None) -> None:
        if difference and not job.accepts_code_change:
            raise Change(difference, earlier, point.path).refusal(job.datasets, OWN_FOLDER)

    kinds = BRANCH_KINDS if is_branching else PART_KEYS
    compare = partial(source_difference, earlier, point.path, experiment, code, kinds)
    difference = on_reader(compare, point, world)
    refuse_unless_accepted(difference)
    model = construct(experiment.config.model, saved_seed(point, world))
    trainer = Trainer(model, experiment.config, world)
    if not restore_weights(trainer, point):
        difference = difference or OTHER_LOGITS
    refuse_unless_accepted(difference)
    restore_optimizer(trainer, point, is_new_code=bool(difference))

    experiment.code_changes = list(earlier.code_changes)
    if difference:
        experiment.code_changes.append(CodeChange(step=earlier.step, names=difference.names))
        world.run_on_all_ranks(
            partial(writer.keep_earlier_code, point.path, earlier.step, difference.diff)
        )
        world.say(f"Carrying on after a change to {', '.join(difference.names)}")
    return trainer


def _attempt(
    job: Job, folder: RunFolder, writer: RunWriter, world: World, last_step: int
) -> RunReport:
    """Train from the newest checkpoint, or from the start."""
    experiment, config, plan, data = job.experiment, job.experiment.config, job.plan, job.data
    point = find_resume_point(folder, experiment, writer, world)
    is_resumed, trunk = point is not None, job.recipe.trunk
    run_id = point.manifest.run_id if point else world.launch
    if trunk and not point:
        point = ResumePoint(trunk.path, trunk.manifest, rank=0)
    elif config.train.branch_from and not point:
        raise UserError(
            f"{folder.path} has no whole checkpoint. Run the same command to branch anew."
        )
    world.run_on_all_ranks(
        lambda: writer.check_room(plan, point.manifest.step if point else 0, last_step)
    )
    world.say("\n".join([*repeats(data, config, plan.tokens), _introduction(config, plan, world)]))

    if point:
        trainer = _restore(job, point, writer, world, is_branching=not is_resumed)
    else:
        trainer = Trainer(world.run_on_all_ranks(job.recipe.initial_model), config, world)
    history = saved_history(point, world) if point else []
    watch = DivergenceWatch(config.model.vocab_size, config.train.divergence_patience)
    watch.replay(history)
    if point:
        world.say(f"{'Resuming from' if is_resumed else 'Branching at'} step {len(history):,}")
    if len(history) < last_step:
        if world.device.compiled:
            world.say(
                "Compiling, and checking the compiled gradients. That can take a minute or two"
            )
            batch = data.batch(1, config, trainer.rows)
            is_trained = bool(point or config.train.init_from)
            check_gradients(trainer, torch.from_numpy(batch), is_trained=is_trained)
        trainer.warm_up()

    benchmarks = world.run_on_all_ranks(lambda: earlier_scores(folder, len(history)))
    with stop_requests() as stop, track(config, world, folder, run_id, history) as tracker:
        writer.begin(config, history)
        run = Run(
            run_id,
            experiment,
            job.note_late_inputs,
            plan,
            data,
            trainer,
            writer,
            tracker,
            watch,
            stop,
            history,
        )
        first = run.step
        if point and not is_resumed:  # so that it no longer needs its parent
            save_checkpoint(run, is_leaving=True)
        launch = Launch(folder.path.resolve().name, is_resumed and first > 0, benchmarks)
        report = finish(run, last_step, launch)
    if world.local_rank == 0 and report.status != "diverged":
        rates = [metrics.tokens_per_second for metrics in run.history[first:]]
        remember_rate(config, world.device.name, world.size, rates, time.monotonic() - job.began)
    return report


def _own_data(config: Config, datasets: Path, folder: RunFolder) -> list[Setting]:
    """An uploaded run does not name its local datasets, so those are found by their tokens."""

    def own_name(number: int, name: str) -> str:
        if not name.startswith(LOCAL_DATASET) or (datasets / name).exists():
            return name
        earlier = newest_manifest(folder)
        if not earlier or not (found := find_dataset(datasets, earlier.fingerprints, number)):
            raise UserError(
                "This config was published without the name of its dataset. Name the same data "
                "with --set data.dataset=NAME."
            )
        return found

    weights = {own_name(n, name): w for n, (name, w) in enumerate(config.data.weights.items())}
    return [] if weights == config.data.weights else [Setting(MIXTURE_KEY, weights, str(datasets))]


def _check_machines_agree(experiment: RunRecord, world: World) -> None:
    first, *others = world.gather(experiment)
    for rank, other in enumerate(others, 1):
        differing = list(first.config.differences(other.config))
        if (other.checksums, other.test_checksums) != (first.checksums, first.test_checksums):
            differing.append("the token files")
        if [*other.config.data.weights.values()] != [*first.config.data.weights.values()]:
            differing.append(MIXTURE_KEY)
        codes = [record.code and record.code.fingerprint for record in (first, other)]
        if not differing and codes[0] != codes[1]:
            differing.append("their code")
        # These decide when ranks talk.
        for key in ("checkpoint_interval", "probe_interval", "divergence_patience", "keep_steps"):
            if getattr(first.config.train, key) != getattr(other.config.train, key):
                differing.append(f"train.{key}")
        if differing:
            raise UserError(
                f"Ranks 0 and {rank} differ in {', '.join(differing)}. Give every machine the same "
                "config, code and data."
            )


def _introduction(config: Config, plan: Schedule, world: World) -> str:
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
