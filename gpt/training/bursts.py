"""The training loop.

The host queues a short burst of steps without looking at their results. Only then do the ranks
exchange their losses and any request to stop, so an ordinary step never waits for the device.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from gpt.config import Config
from gpt.data.dataset import HeldOut, TokenData
from gpt.inference.held_out import HeldOutLoss, loss_sums
from gpt.model.scalars import ADDED_LOSSES, PART_METRICS
from gpt.optim.schedule import Schedule
from gpt.records.checkpoint import Manifest
from gpt.records.divergence import DivergenceWatch
from gpt.records.metrics import StepMetrics
from gpt.records.run_record import RunRecord
from gpt.training.checkpointing.optimizer_file import collect
from gpt.training.checkpointing.writer import RunWriter
from gpt.training.compile_check import CompilerFault, check_skipped_step
from gpt.training.devices.device import DTYPES
from gpt.training.loggers.console import Tracker
from gpt.training.probes import probe
from gpt.training.trainer import Trainer

MAX_BURST_STEPS, MAX_BURST_SECONDS = 10, 1.0
PREFETCHED_BATCHES = 4
PROBE_TOKENS = 2048


@dataclass
class Run:
    """A run in progress. Every rank holds the same history, and so takes the same decisions."""

    id: str
    experiment: RunRecord
    note_late_inputs: Callable[[], None]
    plan: Schedule
    data: TokenData
    trainer: Trainer
    writer: RunWriter
    tracker: Tracker
    watch: DivergenceWatch
    stop_requested: Callable[[], bool]
    history: list[StepMetrics]

    @property
    def config(self) -> Config:
        return self.experiment.config

    @property
    def step(self) -> int:
        return len(self.history)

    @property
    def val_loss(self) -> float | None:
        """At this step, if it was measured."""
        return self.history[-1].val_loss if self.history else None

    @property
    def seconds(self) -> float:
        return self.history[-1].seconds if self.history else 0.0


def run_steps(run: Run, last_step: int) -> bool:
    """Train to `last_step` or until the run diverges. Returns whether a signal came first."""
    interval, kept = run.config.train.checkpoint_interval, run.config.train.keep_steps
    probe_interval = run.config.train.probe_interval or last_step + 1
    clock_start = time.perf_counter() - run.seconds
    steps = range(run.step + 1, last_step + 1)
    burst, interrupted = 1, False

    with closing(prefetch(run.data, run.config, run.trainer.rows, steps)) as batches:
        while run.step < last_step and not interrupted and not run.watch.diverged_at:
            count = min(burst, *(n - run.step % n for n in (last_step, interval, probe_interval)))
            count = min([count, *(step - run.step for step in kept if step > run.step)])
            # Divergence then falls on a burst's last step, which can still be repeated.
            count = min(count, max(1, run.watch.patience - len(run.watch.bad_steps)))
            recent, interrupted = train_burst(run, batches, count, clock_start)
            last = recent[-1]
            if last.skipped and run.trainer.device.compiled:
                suspect_the_compiler(run)
            if last.step % probe_interval == 0:
                last.probes = probe(run.trainer.model, probe_batch(run), run.trainer.device)
            due = last.step % interval == 0 or last.step == last_step or last.step in kept
            if run.watch.diverged_at:
                wants_validation = run.watch.may_be_the_text
            else:
                wants_validation = due and not interrupted
            if wants_validation and run.data.validation:
                interrupted |= not validate(run, run.data.validation)

            run.writer.log(recent)
            is_leaving = interrupted or last.step == last_step or bool(run.watch.diverged_at)
            if due or is_leaving:
                save_checkpoint(run, is_leaving=is_leaving)
            run.tracker.log(recent)
            steps_per_second = last.tokens_per_second / run.plan.tokens_per_step
            longest = 1 if run.watch.bad_steps else MAX_BURST_STEPS
            burst = max(1, min(longest, int(MAX_BURST_SECONDS * steps_per_second)))
    return interrupted


def train_burst(
    run: Run, batches: Iterator[Tensor], count: int, clock_start: float
) -> tuple[list[StepMetrics], bool]:
    """Train `count` steps. Returns their metrics, and whether any rank was asked to stop."""
    world, plan = run.trainer.world, run.plan
    steps = range(run.step + 1, run.step + 1 + count)
    started = time.perf_counter()
    queued = [run.trainer.step(step, next(batches), plan.lr_factor(step)) for step in steps]
    flat = torch.cat([value.flatten() for scalars in queued for value in scalars.values()])
    values = iter(flat.tolist())
    results = [{name: [*islice(values, v.numel())] for name, v in s.items()} for s in queued]
    now = time.perf_counter()

    own = {"stop": run.stop_requested(), "seconds": now - started, "clock": now - clock_start}
    results.insert(0, {name: [value] for name, value in own.items()})
    burst, *means = map(_mean_of_ranks, zip(*world.gather(results)))
    seconds, clock = burst["seconds"], burst["clock"]
    for step, scalars in zip(steps, means):
        metrics = StepMetrics(
            step=step,
            tokens=step * plan.tokens_per_step,
            loss=scalars["loss"],
            learning_rate=run.config.train.learning_rate * plan.lr_factor(step),
            learning_rates=_rates(run, step),
            grad_norm=scalars["grad_norm"],
            tokens_per_second=count * plan.tokens_per_step / seconds,
            seconds=clock - seconds * (steps[-1] - step) / count,
            added_losses=_named(scalars, ADDED_LOSSES),
            part_metrics=_named(scalars, PART_METRICS),
        )
        run.history.append(metrics)
        run.watch.observe(metrics)
    return run.history[-count:], burst["stop"] > 0


def _rates(run: Run, step: int) -> dict[str, float] | None:
    peaks, factor = run.trainer.updater.named_rates, run.plan.lr_factor(step)
    is_one_rate = set(peaks.values()) <= {run.config.train.learning_rate}
    return None if is_one_rate else {k: float(f"{v * factor:.6g}") for k, v in peaks.items()}


def _mean_of_ranks(ranks: tuple[dict[str, list[float]], ...]) -> dict[str, Any]:
    """A part may log something on only some of them. Vectors are rounded, to keep the log small."""
    means: dict[str, Any] = {}
    for name in dict.fromkeys(name for scalars in ranks for name in scalars):
        found = [scalars[name] for scalars in ranks if name in scalars]
        mean = [sum(values) / len(found) for values in zip(*found)]
        means[name] = mean[0] if len(mean) == 1 else [float(f"{value:.4g}") for value in mean]
    return means


def _named(scalars: dict[str, Any], prefix: str) -> dict[str, Any] | None:
    return {k.removeprefix(prefix): v for k, v in scalars.items() if k.startswith(prefix)} or None


def suspect_the_compiler(run: Run) -> None:
    """If the last step was skipped through the compiler's fault, what it spoilt has to go."""
    trainer = run.trainer
    batch = torch.from_numpy(run.data.batch(run.step, run.config, trainer.rows))
    try:
        check_skipped_step(trainer, run.step, batch)
    except CompilerFault:
        trainer.world.run_on_all_ranks(
            lambda: run.writer.set_aside_from(run.watch.bad_since or run.step)
        )
        raise


def validate(run: Run, tokens: HeldOut) -> bool:
    """Returns whether it got to the end. If not, a verdict that it might have lifted waits too."""
    if result := held_out_loss(run, tokens, "validation"):
        run.history[-1].val_loss = result.loss
        run.watch.observe_validation(result.loss)
    else:
        run.watch.diverged_at = None
    return result is not None


def held_out_loss(run: Run, tokens: HeldOut, what: str) -> HeldOutLoss | None:
    """None if a request to stop cut the measurement short."""

    def carry_on(done: float) -> bool:
        run.tracker.evaluating(what, run.step, done)
        return not run.stop_requested()

    world, length = run.trainer.world, run.config.model.context_length
    file, part = tokens.file, tokens.part
    share = (world.rank, world.size)
    dtype = DTYPES[world.device.test_precision]
    with run.trainer.updater.eval_weights():
        sums = loss_sums(run.trainer.model, file, part, length, dtype, share, carry_on)
    sums = world.sum(sums)
    is_whole = sums[0] == file.count_sequences(length, part)
    return HeldOutLoss.from_sums(sums, length) if is_whole else None


def probe_batch(run: Run) -> Tensor:
    """The same few sequences every time, so that a change in a probe is a change in the model."""
    count = min(run.trainer.microbatch, max(1, PROBE_TOKENS // run.config.model.context_length))
    return torch.from_numpy(run.data.batch(1, run.config, range(count)))


def save_checkpoint(run: Run, *, is_leaving: bool) -> None:
    """A state that may be diverging is saved only on the way out, and only if it is finite."""
    is_good = run.watch.is_healthy and not run.watch.is_hopeless(run.val_loss or 0)
    if has_finite_weights(run.trainer) if is_leaving else is_good:
        run.note_late_inputs()
        manifest = Manifest(
            **dict(run.experiment), run_id=run.id, step=run.step, val_loss=run.val_loss
        )
        bad_since = run.watch.bad_since or (run.step + 1 if is_good else run.step)
        state = collect(run.trainer.updater, run.trainer.world)
        with run.trainer.updater.eval_weights():
            run.writer.save(run.trainer.model, state, manifest, run.history, bad_since - 1)


def has_finite_weights(trainer: Trainer) -> bool:
    faults = sum((~tensor.isfinite()).any() for tensor in trainer.model.parameters())
    return not any(trainer.world.gather(bool(faults)))


def prefetch(data: TokenData, config: Config, rows: range, steps: range) -> Generator[Tensor]:
    """This rank's batches, read a few steps early so that a slow disk does not hold up a step."""
    with ThreadPoolExecutor(1) as reader:
        ahead = deque(
            reader.submit(data.batch, step, config, rows) for step in steps[:PREFETCHED_BATCHES]
        )
        for step in steps:
            if (later := step + PREFETCHED_BATCHES) in steps:
                ahead.append(reader.submit(data.batch, later, config, rows))
            yield torch.from_numpy(ahead.popleft().result())
