"""Turn the tensors that steps return into lines of metrics.jsonl."""

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from gpt.model.objective import Scalars
from gpt.model.scalars import ADDED_LOSSES, PART_METRICS
from gpt.optim.schedule import Step
from gpt.records.metrics import StepMetrics
from gpt.training.devices.world import World

if TYPE_CHECKING:
    from gpt.training.trainer import Trainer

Numbers = dict[str, list[float]]
"""One step's scalars on the host. A list is longer than 1 for a vector."""


def to_host(steps: Sequence[Scalars]) -> list[Numbers]:
    """In one copy, so that the host waits for the device only once."""
    flat = torch.cat([tensor.flatten() for scalars in steps for tensor in scalars.values()])
    values = iter(flat.tolist())
    return [
        {name: list(islice(values, tensor.numel())) for name, tensor in scalars.items()}
        for scalars in steps
    ]


def mean_over_ranks(steps: list[Numbers], world: World) -> list[dict[str, Any]]:
    return [_mean(of_ranks) for of_ranks in zip(*world.gather(steps))]


def step_metrics(
    trainer: "Trainer", step: Step, scalars: dict[str, Any], seconds: float, clock: float
) -> StepMetrics:
    """`seconds` is the time that this step took, and `clock` the run's time at its end."""
    peak_rate = trainer.config.train.learning_rate
    peak_rates = trainer.optimizer.named_rates
    rates = {name: float(f"{peak * step.lr_factor:.6g}") for name, peak in peak_rates.items()}
    has_one_rate = set(peak_rates.values()) <= {peak_rate}
    return StepMetrics(
        step=step.number,
        tokens=step.tokens,
        loss=scalars["loss"],
        learning_rate=peak_rate * step.lr_factor,
        learning_rates=None if has_one_rate else rates,
        grad_norm=scalars["grad_norm"],
        tokens_per_second=step.batch_size * trainer.config.model.context_length / seconds,
        seconds=clock,
        added_losses=_with_prefix(scalars, ADDED_LOSSES),
        part_metrics=_with_prefix(scalars, PART_METRICS),
    )


def _mean(of_ranks: tuple[Numbers, ...]) -> dict[str, Any]:
    """A part may log something on only some ranks. Vectors are rounded, to keep the log small."""
    means: dict[str, Any] = {}
    for name in dict.fromkeys(name for numbers in of_ranks for name in numbers):
        found = [numbers[name] for numbers in of_ranks if name in numbers]
        mean = [sum(values) / len(found) for values in zip(*found)]
        means[name] = mean[0] if len(mean) == 1 else [float(f"{value:.4g}") for value in mean]
    return means


def _with_prefix(scalars: dict[str, Any], prefix: str) -> dict[str, Any] | None:
    found = {k.removeprefix(prefix): value for k, value in scalars.items() if k.startswith(prefix)}
    return found or None
