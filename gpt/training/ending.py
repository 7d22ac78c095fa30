"""The end of a run: its last steps, its tests and its report."""

import os
import platform
import statistics
from typing import NamedTuple

import numpy as np
import torch

import gpt
from gpt.config import Slice
from gpt.data.dataset import HeldOut
from gpt.data.mixture import counts
from gpt.errors import UserError
from gpt.inference.held_out import HeldOutLoss
from gpt.model.size import count_active_parameters, flops_per_token, has_only_our_parts
from gpt.parts.checks.causality import leak_after_training
from gpt.records.report import Drawn, RunReport, Status
from gpt.records.run_folder import RunFolder
from gpt.records.scores import Score
from gpt.training.bursts import Run, held_out_loss, run_steps, save_checkpoint
from gpt.training.signals import SIDE_BY_SIDE

CHECKED_SEQUENCES, CHECKED_LENGTH = 8, 256

Tests = dict[str, HeldOutLoss]
"""By the name of the test set. That of the run's own test is empty."""


class Launch(NamedTuple):
    name: str
    is_resumed: bool
    benchmarks: list[Score]


def earlier_scores(folder: RunFolder, step: int) -> list[Score]:
    """A run that only repeats its tests keeps them."""
    report = folder.report()
    return report.benchmarks if report and report.steps == step == report.planned_steps else []


def finish(run: Run, last_step: int, launch: Launch) -> RunReport:
    """Train what is left, measure the test loss if that was all, and write the report."""
    run.tracker.begin(_report(run, launch, None, None).model_copy(update={"status": "running"}))
    if run.step >= last_step:  # --stop-after 0, or a run that was cut off after its last step
        save_checkpoint(run, is_leaving=True)
    interrupted = run_steps(run, last_step)

    val_loss, tests = run.val_loss, None
    if run.step == run.plan.steps and not interrupted and not run.watch.diverged_at:
        if val_loss is None and run.data.validation:  # a signal had cut it short
            late = held_out_loss(run, run.data.validation, "validation")
            val_loss = late.loss if late else None
        _check_trained(run)
        if (tests := _test(run)) is not None:
            last_loss = tests[""].loss if "" in tests else statistics.median(run.watch.recent)
            run.watch.conclude(run.step, last_loss)

    report = _report(run, launch, val_loss, None if run.watch.diverged_at else tests)
    run.trainer.world.run_on_all_ranks(lambda: run.writer.finish(report, run.history))
    run.tracker.finish(report)
    return report


def _test(run: Run) -> Tests | None:
    """None if a request to stop cut it short."""
    tests = {}
    for name, tokens in (
        ({"": run.data.test} if run.data.test else {}) | run.data.test_sets
    ).items():
        if not (result := held_out_loss(run, tokens, f"{name} test".strip())):
            return None
        tests[name] = result
    return tests


def _drawn(run: Run) -> dict[str, Drawn]:
    weights, length = run.config.data.weights, run.config.model.context_length
    sequences = counts(run.step * run.config.train.batch_size, list(weights.values()))
    return {
        name: Drawn(tokens=count * length, epochs=count / max(1, file.count_sequences(length)))
        for name, file, count in zip(weights, run.data.train, sequences)
    }


def _check_trained(run: Run) -> None:
    model, world = run.trainer.model, run.trainer.world
    if has_only_our_parts(model.config):
        return
    length = min(model.config.context_length, CHECKED_LENGTH)
    trained_on = max(run.data.train, key=len)
    sample = run.data.test or HeldOut(trained_on, Slice(tokens=len(trained_on)))
    count = min(CHECKED_SEQUENCES, sample.file.count_sequences(length, sample.part))
    text = sample.file.sequences(np.arange(count), length, sample.part.start)
    ids = torch.from_numpy(text[:, :-1]).to(model.device)
    if leak := next(filter(None, world.gather(leak_after_training(model, ids))), None):
        raise UserError(f"The run gets no test loss. {leak}")


def _report(run: Run, launch: Launch, val_loss: float | None, tests: Tests | None) -> RunReport:
    world = run.trainer.world
    unfinished: Status = "diverged" if run.watch.diverged_at else "stopped"
    test = (tests or {}).get("")
    tokens = run.step * run.plan.tokens_per_step
    rate = tokens / run.seconds if run.seconds else None
    return RunReport(
        **dict(run.experiment),
        name=launch.name,
        status=unfinished if tests is None else "completed",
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
        test_losses={name: test.loss for name, test in (tests or {}).items() if name},
        datasets=_drawn(run),
        train_seconds=run.seconds,
        tokens_per_second=rate,
        mfu=rate and world.device.mfu(rate * flops_per_token(run.config.model) / world.size),
        device=world.device.name,
        ranks=world.size,
        test_precision=world.device.test_precision,
        compiled=world.device.compiled,
        microbatch_size=run.trainer.microbatch,
        notes=list(world.device.notes),
        resumed=launch.is_resumed,
        benchmarks=launch.benchmarks,
        side_by_side=int(os.environ.get(SIDE_BY_SIDE, 1)),
        versions={
            "gptlab": gpt.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        },
    )
