"""The training loop. Start at `Trainer.fit`.

Reading a loss from a GPU makes the host wait for it. So the loop queues a few steps without
looking at their results, and then "syncs": it fetches their metrics, and averages those over the
ranks. After a sync every rank has the same history, and so takes the same decisions.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from gpt.data.batches import Batch, BatchReader
from gpt.data.dataset import HeldOut
from gpt.inference.held_out import HeldOutLoss, loss_sums
from gpt.model.objective import Objective, Scalars
from gpt.model.passes import keeping_buffers, without_reentry
from gpt.model.registry import instantiate
from gpt.model.seeding import reseed
from gpt.model.transformer import GPT
from gpt.optim.optimizer import OptimizerWrapper
from gpt.optim.schedule import Step
from gpt.records.metrics import StepMetrics
from gpt.training.callbacks import Callback
from gpt.training.devices.device import DTYPES
from gpt.training.devices.microbatch import microbatch_size
from gpt.training.devices.world import World
from gpt.training.spec import RunSpec
from gpt.training.step_metrics import mean_over_ranks, step_metrics, to_host
from gpt.training.wrappers import backward, compile_objective, data_parallel, without_all_reduce

if TYPE_CHECKING:
    from gpt.training.checkpointing.checkpointer import Checkpointer

# A sync comes after this many steps or seconds, whichever is less.
MAX_SYNC_STEPS, MAX_SYNC_SECONDS = 10, 1.0


class Trainer:
    def __init__(self, model: GPT, spec: RunSpec, world: World) -> None:
        self.config = spec.config
        self.schedule = spec.schedule
        self.world = world
        self.device = world.device
        self.model = model.to(self.device.target).train()
        self.optimizer = OptimizerWrapper(model, self.config.train, world)
        self.microbatch_size = microbatch_size(self.config, world.size, self.device)

        self.loss_function = instantiate("loss", self.config.train.loss, self.config.train)
        objective = Objective(model, self.device.dtype, self.device.loss_chunk, self.loss_function)
        if self.device.compiled:
            compile_objective(objective)
        self.objective: nn.Module = data_parallel(objective) if world.size > 1 else objective

        self.history: list[StepMetrics] = []
        self.callbacks: list[Callback] = []
        self.stop_requested: Callable[[], bool] = lambda: False  # by a signal to this process
        self.is_interrupted = False  # whether any rank has received such a signal
        self._steps_per_sync = 1
        self._clock_start = 0.0

    @property
    def step(self) -> int:
        """The last step whose metrics have been fetched. Steps count from 1."""
        return len(self.history)

    @property
    def should_stop(self) -> bool:
        return self.is_interrupted or any(callback.should_stop() for callback in self.callbacks)

    def fit(self, reader: BatchReader, checkpointer: "Checkpointer", last_step: int) -> None:
        """Train up to `last_step`, unless a signal or a callback stops the run before that."""
        steps = [self.schedule.at(number) for number in range(self.step + 1, last_step + 1)]
        self._start_clock()

        with closing(reader.prefetch(steps)) as batches:
            while self.step < last_step and not self.should_stop:
                checkpoint_step = min(checkpointer.next_step(self.step), last_step)
                sync_step = min(self._next_sync_step(), checkpoint_step)

                started = time.perf_counter()
                results = []
                for number in range(self.step + 1, sync_step + 1):
                    results.append(self.train_step(self.schedule.at(number), next(batches)))
                    for callback in self.callbacks:
                        callback.after_step(self, number)

                metrics = self._sync(results, started)
                for callback in self.callbacks:
                    callback.after_sync(self, metrics)

                if self.step == checkpoint_step and not self.should_stop:
                    self.validate(reader.data.validation)
                for callback in self.callbacks:
                    callback.log(metrics)
                if self.step == checkpoint_step or self.should_stop:
                    checkpointer.save(self, is_last=self.step == last_step or self.should_stop)

    def train_step(self, step: Step, batch: Batch) -> Scalars:
        """One update, from this rank's rows. Returns the numbers to log, still on the device.

        To log another number, set `scalars["part_metrics/its_name"]` to a new tensor. It is read
        only at the next sync, so a view of a weight would show a later value.
        """
        scalars = self._forward_backward(step.number, batch.uploaded(self.device.upload))
        reseed(self.config.train.seed, step.number, "update", device=self.device.target)
        scalars["grad_norm"] = self.optimizer.step(step.lr_factor)
        return scalars

    def _forward_backward(self, step: int, batch: Batch) -> Scalars:
        """Add up the gradients of the microbatches. DDP averages them over the ranks."""
        loss_scale = self.optimizer.scaler.current()  # 1, except in fp16
        scale = self.token_scale(batch, loss_scale)
        cross_entropy = torch.zeros_like(scale)
        logged = defaultdict(list)

        starts = range(0, len(batch.inputs), self.microbatch_size)
        for first in starts:
            is_last = first == starts[-1]
            with nullcontext() if is_last else without_all_reduce(self.objective):
                to_minimise, scalars = self.microbatch_loss(
                    self.objective, step, batch, first, scale
                )
                backward(to_minimise, self.optimizer.trained)
            cross_entropy += scalars.pop("loss")
            for name, value in scalars.items():
                logged[name].append(value)

        means = {name: _mean(values) for name, values in logged.items()}
        return {"loss": cross_entropy / loss_scale, **means}

    def token_scale(self, batch: Batch, loss_scale: Tensor) -> Tensor:
        """Each token's weight in the loss: `loss_scale` over the scored tokens per rank."""
        return loss_scale / (max(1, batch.target_count) / self.world.size)

    def microbatch_loss(
        self, objective: nn.Module, step: int, batch: Batch, first: int, scale: Tensor
    ) -> tuple[Tensor, Scalars]:
        """What `objective` gives for the microbatch that starts at row `first`."""
        # Dropout is seeded by the row's place in the whole batch, so a resume repeats it.
        row = self.world.rank * len(batch.inputs) + first
        reseed(self.config.train.seed, step, row, device=self.device.target)
        with self.device.autocast(), without_reentry():
            return objective(batch.rows(first, self.microbatch_size), scale)

    def validate(self, tokens: HeldOut | None) -> None:
        """Add the validation loss to the last step's metrics."""
        if tokens is None or self.history[-1].val_loss is not None:
            return
        result = self.evaluate(tokens, "validation")
        if result is None:
            self.is_interrupted = True
            return
        self.history[-1].val_loss = result.loss
        for callback in self.callbacks:
            callback.after_validation(result.loss)

    def evaluate(self, tokens: HeldOut, name: str) -> HeldOutLoss | None:
        """The loss on held-out tokens. None if a signal cut the measurement short."""

        def carry_on(fraction_done: float) -> bool:
            for callback in self.callbacks:
                callback.during_evaluation(name, self.step, fraction_done)
            return not self.stop_requested()

        length = self.config.model.context_length
        dtype = DTYPES[self.device.test_precision]
        shard = (self.world.rank, self.world.size)
        with self.eval_weights():
            sums = loss_sums(self.model, tokens.file, tokens.part, length, dtype, shard, carry_on)
        sums = self.world.sum(sums)
        is_complete = sums[0] == tokens.file.count_sequences(length, tokens.part)
        return HeldOutLoss.from_sums(sums, length) if is_complete else None

    def eval_weights(self) -> AbstractContextManager[None]:
        """Inside it, the model has the weights that are measured and saved.

        Those differ from the weights in training for schedule-free and averaging optimizers.
        """
        return self.optimizer.eval_weights()

    def settle_ddp_buckets(self) -> None:
        """A pass that changes no weight, to let DDP settle its buckets.

        DDP regroups gradients after its first pass. That changes the order of their sums, so the
        first step after a resume would otherwise round differently from an unbroken run's.
        """
        if self.world.size == 1:
            return
        shape = (self.microbatch_size, self.config.model.context_length + 1)
        batch = Batch.from_sequences(torch.zeros(shape, dtype=torch.int64), self.world.size)
        with keeping_buffers(self.model):
            self._forward_backward(0, batch.uploaded(self.device.upload))
        self.model.zero_grad()

    def _start_clock(self) -> None:
        """A resumed run carries on from the time that it had trained for."""
        earlier_seconds = self.history[-1].seconds if self.history else 0.0
        self._clock_start = time.perf_counter() - earlier_seconds

    def _next_sync_step(self) -> int:
        wanted = [callback.next_sync_step(self.step) for callback in self.callbacks]
        return min([self.step + self._steps_per_sync, *filter(None, wanted)])

    def _sync(self, results: Sequence[Scalars], started: float) -> list[StepMetrics]:
        """Wait for the queued steps, and add their metrics to the history."""
        numbers = to_host(results)
        now = time.perf_counter()
        timing = {
            "seconds": [now - started],
            "clock": [now - self._clock_start],
            "stop": [float(self.stop_requested())],
        }
        sync, *means = mean_over_ranks([timing, *numbers], self.world)
        self.is_interrupted = sync["stop"] > 0

        step_seconds = sync["seconds"] / len(results)
        self._steps_per_sync = max(1, min(MAX_SYNC_STEPS, int(MAX_SYNC_SECONDS / step_seconds)))
        clock = sync["clock"] - sync["seconds"]
        for scalars in means:
            clock += step_seconds
            step = self.schedule.at(self.step + 1)
            self.history.append(step_metrics(self, step, scalars, step_seconds, clock))
        return self.history[-len(results) :]


def _mean(values: list[Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else torch.stack(values).mean(0)
