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
from gpt.training.trainer import Trainer, without_all_reduce

# A gradient may always be off by this share of its norm.
TOLERANCE = {"bf16": 0.02, "fp16": 0.005, "tf32": 0.005, "fp32": 0.005}
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11, "tf32": 2**-11, "fp32": 2**-11}
ROUNDING_TRIALS = 8
FP16_MARGIN = 16  # an overflow this near to the loss scale is no fault of the compiler's
FAR_FROM_OVERFLOW = 1e12  # for a gradient's norm, whose square has to fit in fp32

Gradients = dict[str, Tensor]


class CompilerFault(Exception):  # every rank raises it, with the same reason
    """The compiled step cannot be trusted here."""


def check_gradients(trainer: Trainer, batch: Tensor, *, is_trained: bool = False) -> None:
    """Compare each parameter's gradient on a microbatch. It leaves the trainer as it was."""
    batch = trainer.device.upload(batch[: trainer.microbatch])
    scale = trainer.updater.scaler.current() / batch[:, 1:].numel()
    if trainer.updater.scaler.enabled:
        scale /= FP16_MARGIN
    with keeping_weights(trainer.model):
        if is_trained:
            _start_afresh(trainer.model)
        # Zeros would stop the gradients behind them, and a gain of one would hide a missing factor.
        add_noise(trainer.model, 0.1, seed=0)
        fault = _compare(trainer, batch, scale)
    trainer.device.release_memory()
    if fault := next(filter(None, trainer.world.gather(fault)), None):
        raise CompilerFault(fault)


def check_skipped_step(trainer: Trainer, step: int, batch: Tensor) -> None:
    """Repeat eagerly the step that was just skipped, and so left the weights as they were."""
    batch, scaler = trainer.device.upload(batch), trainer.updater.scaler
    loss_scale = scaler.current() * (FP16_MARGIN if scaler.enabled else 1)
    scale = loss_scale / batch[:, 1:].numel()
    norms = [
        get_total_norm(_eager_gradients(trainer, step, batch, first, scale).values()) / loss_scale
        for first in range(0, len(batch), trainer.microbatch)
    ]
    if all(trainer.world.gather(bool(torch.stack(norms).sum() < FAR_FROM_OVERFLOW))):
        raise CompilerFault(
            f"at step {step:,} the compiled gradient was not finite, and the eager one is"
        )


def _start_afresh(model: GPT) -> None:
    """A trained model's gradients nearly cancel, so their rounding would hide a fault."""
    fresh = build_model(model.config, model.seed)
    for weight, initial in zip(model.parameters(), fresh.parameters(), strict=True):
        weight.detach().copy_(initial.detach())


def _compare(trainer: Trainer, batch: Tensor, scale: Tensor) -> str | None:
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
    trainer: Trainer, batch: Tensor, scale: Tensor, eager: Gradients
) -> dict[str, float]:
    """How far each eager gradient typically moves when the weights move by a rounding."""
    trials = []
    for seed in range(1, ROUNDING_TRIALS + 1):
        with with_noise(trainer.model, ROUNDING[trainer.device.precision], seed):
            trials.append(_distances(_eager_gradients(trainer, 0, batch, 0, scale), eager))
    return {name: math.hypot(*(t[name] for t in trials)) / math.sqrt(len(trials)) for name in eager}


def _eager_gradients(
    trainer: Trainer, step: int, batch: Tensor, first: int, scale: Tensor
) -> Gradients:
    """Each block is computed twice and not stored, so this fits wherever the compiled step does."""
    device = trainer.device.eager("to compare")
    objective = Objective(trainer.model, device.dtype, device.loss_chunk)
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
