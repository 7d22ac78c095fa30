"""Make the compiled step prove, on this machine, that it computes what the eager one does."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.utils.checkpoint import checkpoint

from gpt.data.batches import Batch, BatchReader
from gpt.errors import first_line
from gpt.model.build import build_model
from gpt.model.objective import Objective
from gpt.model.passes import (
    add_noise,
    gradients,
    keeping_buffers,
    keeping_weights,
    saved_buffers,
    with_noise,
)
from gpt.model.transformer import GPT
from gpt.records.metrics import StepMetrics
from gpt.training.callbacks import Callback
from gpt.training.checkpointing.checkpointer import Checkpointer
from gpt.training.trainer import Trainer
from gpt.training.wrappers import without_all_reduce

# A gradient may always be off by this fraction of its norm.
TOLERANCE = {"bf16": 0.02, "fp16": 0.005, "tf32": 0.005, "fp32": 0.005}
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11, "tf32": 2**-11, "fp32": 2**-11}
ROUNDING_TRIALS = 8
FP16_MARGIN = 16  # an overflow this near to the loss scale is no fault of the compiler's
FAR_FROM_OVERFLOW = 1e12  # for a gradient's norm, whose square has to fit in fp32

Gradients = dict[str, Tensor]


class CompilerFault(Exception):  # every rank raises it, with the same reason
    """The compiled step cannot be trusted here."""


def check_compiled_step(trainer: Trainer, reader: BatchReader) -> None:
    """Before the first step. It does nothing for an eager run."""
    if trainer.device.compiled:
        message = "Compiling, and checking the compiled gradients. That can take a minute or two"
        trainer.world.say(message)
        is_trained = bool(trainer.step or trainer.config.train.parent)
        check_gradients(trainer, reader.read(trainer.schedule.at(1)), is_trained=is_trained)


def check_gradients(trainer: Trainer, batch: Batch, *, is_trained: bool = False) -> None:
    """Compare each parameter's gradient on a microbatch. It leaves the trainer as it was."""
    batch = batch.rows(0, trainer.microbatch_size).uploaded(trainer.device.upload)
    scale = trainer.optimizer.scaler.current() / batch.targets.numel()
    if trainer.optimizer.scaler.enabled:
        scale /= FP16_MARGIN
    with keeping_weights(trainer.model):
        if is_trained:
            _start_afresh(trainer.model)
        # Zeros would stop the gradients behind them, and a gain of one would hide a missing factor.
        add_noise(trainer.model, 0.1, seed=0)
        fault = _compare(trainer, batch, scale)
    trainer.device.release_memory()
    fault = trainer.world.first_found(fault)
    if fault:
        raise CompilerFault(fault)


class SkippedStepCheck(Callback):
    """Repeats eagerly a step whose compiled gradient was not finite, to see if it is at fault."""

    def __init__(self, reader: BatchReader, checkpointer: Checkpointer) -> None:
        self.reader = reader
        self.checkpointer = checkpointer

    def after_sync(self, trainer: Trainer, metrics: list[StepMetrics]) -> None:
        # Only the last step can be repeated. It was skipped, so the weights are as it found them.
        if not metrics[-1].skipped or not self._is_finite_eagerly(trainer):
            return
        first_spoilt_step = self.checkpointer.watch.bad_since or trainer.step
        set_aside = self.checkpointer.writer.set_aside_from
        trainer.world.run_on_all_ranks(lambda: set_aside(first_spoilt_step))
        raise CompilerFault(
            f"at step {trainer.step:,} the compiled gradient was not finite, and the eager one is"
        )

    def _is_finite_eagerly(self, trainer: Trainer) -> bool:
        batch = self.reader.read(trainer.schedule.at(trainer.step)).uploaded(trainer.device.upload)
        scaler = trainer.optimizer.scaler
        loss_scale = scaler.current() * (FP16_MARGIN if scaler.enabled else 1)
        scale = trainer.token_scale(batch, loss_scale)
        norm = torch.zeros_like(scale)
        for first in range(0, len(batch.inputs), trainer.microbatch_size):
            found = _eager_gradients(trainer, trainer.step, batch, first, scale)
            norm += get_total_norm(found.values()) / loss_scale
        return all(trainer.world.gather(bool(norm < FAR_FROM_OVERFLOW)))


def _start_afresh(model: GPT) -> None:
    """A trained model's gradients nearly cancel, so their rounding would hide a fault."""
    fresh = build_model(model.config, model.seed)
    for weight, initial in zip(model.parameters(), fresh.parameters(), strict=True):
        weight.detach().copy_(initial.detach())


def _compare(trainer: Trainer, batch: Batch, scale: Tensor) -> str | None:
    eager = _eager_gradients(trainer, 0, batch, 0, scale)  # first: it shows a model's own errors
    try:
        with without_all_reduce(trainer.objective), keeping_buffers(trainer.model):
            loss, _ = trainer.microbatch_loss(trainer.objective, 0, batch, 0, scale)
            compiled = gradients(trainer.model, loss)
    except torch._dynamo.exc.TorchDynamoException as error:
        return f"torch.compile failed ({first_line(error)})"

    errors = _distances(compiled, eager)
    zeros = {name for name, gradient in compiled.items() if not gradient.any()}
    del compiled  # to make room for the passes below
    norms = {name: gradient.norm().item() for name, gradient in eager.items()}
    tolerance = TOLERANCE[trainer.device.precision]
    # Where the eager gradient is not finite either, there is nothing to compare with.
    suspects = [n for n, norm in norms.items() if norm < math.inf and errors[n] > tolerance * norm]
    if not suspects:
        return None

    rounding = _rounding_errors(trainer, batch, scale, eager)
    wrong = {}
    for name in suspects:
        # A sum that nearly cancels is mostly rounding. The fewer its values, the wider that varies.
        # But rounding does not explain a gradient that is nothing but zeros.
        leeway = 1 if name in zeros else 2 + 6 / math.sqrt(eager[name].numel())
        if errors[name] == math.inf or errors[name] > leeway * rounding[name]:
            wrong[name] = errors[name] / norms[name] if norms[name] else math.inf
    if not wrong:
        return None
    worst = max(reversed(wrong), key=wrong.__getitem__)  # a fault spreads to the layers before it
    how = "is not finite" if errors[worst] == math.inf else f"is off by {wrong[worst]:.0%}"
    return (
        f"the compiled gradient of {worst} {how} ({len(wrong)} of {len(norms)} gradients differ "
        "from the eager ones)"
    )


def _rounding_errors(
    trainer: Trainer, batch: Batch, scale: Tensor, eager: Gradients
) -> dict[str, float]:
    """How far each eager gradient typically moves when the weights move by a rounding."""
    trials = []
    for seed in range(1, ROUNDING_TRIALS + 1):
        with with_noise(trainer.model, ROUNDING[trainer.device.precision], seed):
            trials.append(_distances(_eager_gradients(trainer, 0, batch, 0, scale), eager))
    return {name: math.hypot(*(t[name] for t in trials)) / math.sqrt(len(trials)) for name in eager}


def _eager_gradients(
    trainer: Trainer, step: int, batch: Batch, first: int, scale: Tensor
) -> Gradients:
    """Each block is computed twice and not stored, so this fits wherever the compiled step does."""
    device = trainer.device.eager("to compare")
    objective = Objective(trainer.model, device.dtype, device.loss_chunk, trainer.loss_function)
    for block in trainer.model.blocks:
        block.forward = partial(_recomputed, block, block.forward)
    try:
        with keeping_buffers(trainer.model):
            loss, _ = trainer.microbatch_loss(objective, step, batch, first, scale)
            return gradients(trainer.model, loss)
    finally:
        for block in trainer.model.blocks:
            del block.forward


def _recomputed(block: nn.Module, forward: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """torch repeats its own random numbers. The second pass needs the rest of the state too."""
    python, numpy = random.getstate(), np.random.get_state()
    buffers = {name: buffer.clone() for name, buffer in saved_buffers(block).items()}

    @contextmanager
    def as_before() -> Iterator[None]:
        random.setstate(python)
        np.random.set_state(numpy)
        for name, buffer in buffers.items():
            block.get_buffer(name).data.copy_(buffer)
        yield

    contexts = nullcontext(), as_before()
    return checkpoint(forward, *inputs, use_reentrant=False, context_fn=lambda: contexts)


def _distances(found: Gradients, wanted: Gradients) -> dict[str, float]:
    distances = {name: (found[name] - wanted[name]).norm().item() for name in wanted}
    return {name: math.inf if math.isnan(value) else value for name, value in distances.items()}
