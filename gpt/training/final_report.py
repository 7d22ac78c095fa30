"""The end of a run: its test losses and its report."""

import os
import platform
import statistics
from typing import NamedTuple

import numpy as np
import torch

import gpt
from gpt.config import Slice
from gpt.data.dataset import HeldOut, TokenData
from gpt.data.mixture import counts
from gpt.errors import UserError
from gpt.inference.held_out import HeldOutLoss
from gpt.model.size import count_active_parameters, flops_per_token, has_only_our_parts
from gpt.parts.checks.causality import leak_after_training
from gpt.records.divergence import DivergenceWatch
from gpt.records.report import Drawn, RunReport, Status
from gpt.training.checkpointing.checkpointer import Checkpointer
from gpt.training.signals import SIDE_BY_SIDE
from gpt.training.trainer import Trainer

CHECKED_SEQUENCES, CHECKED_LENGTH = 8, 256


class Tests(NamedTuple):
    val_loss: float | None = None
    test: HeldOutLoss | None = None
    """None also where the dataset holds nothing out."""
    test_sets: dict[str, float] | None = None
    """None unless the run has completed."""


def run_tests(trainer: Trainer, data: TokenData, watch: DivergenceWatch) -> Tests:
    """Only a run that has reached its last step is tested."""
    val_loss = trainer.history[-1].val_loss if trainer.history else None
    if trainer.step < trainer.schedule.steps or trainer.should_stop:
        return Tests(val_loss)
    if val_loss is None and data.validation:  # a signal had cut it short
        validation = trainer.evaluate(data.validation, "validation")
        val_loss = validation.loss if validation else None
    _refuse_leaks(trainer, data)

    test = trainer.evaluate(data.test, "test") if data.test else None
    if data.test and not test:
        return Tests(val_loss)
    test_sets = {}
    for name, tokens in data.test_sets.items():
        result = trainer.evaluate(tokens, f"{name} test")
        if not result:
            return Tests(val_loss)
        test_sets[name] = result.loss

    watch.conclude(trainer.step, test.loss if test else statistics.median(watch.recent))
    return Tests(val_loss) if watch.diverged_at else Tests(val_loss, test, test_sets)


def make_report(
    trainer: Trainer, data: TokenData, checkpointer: Checkpointer, tests: Tests
) -> RunReport:
    config, world, device = trainer.config, trainer.world, trainer.device
    diverged_at, point = checkpointer.watch.diverged_at, checkpointer.point
    status: Status = "completed"
    if tests.test_sets is None:
        status = "diverged" if diverged_at else "stopped"
    tokens = trainer.history[-1].tokens if trainer.history else 0
    seconds = trainer.history[-1].seconds if trainer.history else 0.0
    rate = tokens / seconds if seconds else None
    return RunReport(
        **dict(checkpointer.current_record()),
        name=checkpointer.folder.path.resolve().name,
        status=status,
        steps=trainer.step,
        planned_steps=trainer.schedule.steps,
        skipped_steps=sum(metrics.skipped for metrics in trainer.history),
        diverged_at=diverged_at,
        tokens=tokens,
        parameters=trainer.schedule.parameters,
        active_parameters=count_active_parameters(config.model),
        val_loss=tests.val_loss,
        test_loss=tests.test.loss if tests.test else None,
        test_tokens=tests.test.tokens if tests.test else None,
        test_losses=tests.test_sets or {},
        datasets=_tokens_by_dataset(trainer, data, tokens),
        train_seconds=seconds,
        tokens_per_second=rate,
        mfu=rate and device.mfu(rate * flops_per_token(config.model) / world.size),
        device=device.name,
        ranks=world.size,
        test_precision=device.test_precision,
        compiled=device.compiled,
        microbatch_size=trainer.microbatch_size,
        notes=list(device.notes),
        resumed=bool(point and not point.is_parents and point.manifest.step),
        benchmarks=checkpointer.benchmarks,
        side_by_side=int(os.environ.get(SIDE_BY_SIDE, 1)),
        versions={
            "gptlab": gpt.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        },
    )


def _tokens_by_dataset(trainer: Trainer, data: TokenData, tokens: int) -> dict[str, Drawn]:
    weights, length = trainer.config.data.weights, trainer.config.model.context_length
    sequences = counts(tokens // length, list(weights.values()))
    return {
        name: Drawn(tokens=count * length, epochs=count / max(1, file.count_sequences(length)))
        for name, file, count in zip(weights, data.train, sequences)
    }


def _refuse_leaks(trainer: Trainer, data: TokenData) -> None:
    """A user's part may have learned to look at later tokens, in a way that noise did not show."""
    model = trainer.model
    if has_only_our_parts(model.config):
        return
    length = min(model.config.context_length, CHECKED_LENGTH)
    largest = max(data.train, key=len)
    sample = data.test or HeldOut(largest, Slice(tokens=len(largest)))
    count = min(CHECKED_SEQUENCES, sample.file.count_sequences(length, sample.part))
    sequences = sample.file.sequences(np.arange(count), length, sample.part.start)
    ids = torch.from_numpy(sequences[:, :-1]).to(model.device)
    leak = trainer.world.first_found(leak_after_training(model, ids))
    if leak:
        raise UserError(f"The run gets no test loss. {leak}")
