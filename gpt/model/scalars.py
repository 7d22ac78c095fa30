"""`add_loss` and `log_metric`, which parts call in `forward`. They act only in a training step."""

import torch
from torch import Tensor

ADDED_LOSSES = "added_losses/"
PART_METRICS = "part_metrics/"
LONGEST_VECTOR = 1024


class _Collector:
    values: dict[str, list[Tensor | float]] | None = None


_collector = _Collector()


def add_loss(name: str, value: Tensor) -> None:
    """Add a number to the mean cross-entropy that is minimised. Calls with one name add up."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} should be one number, and has the shape {tuple(value.shape)}")
    _collect(ADDED_LOSSES + name, value)


def log_metric(name: str, value: Tensor | float) -> None:
    """Record a number or a short vector at every step. Calls with one name are averaged."""
    if isinstance(value, Tensor) and value.numel() > LONGEST_VECTOR:
        raise ValueError(f"{name} has {value.numel():,} values. The limit is {LONGEST_VECTOR:,}")
    _collect(PART_METRICS + name, value.detach() if isinstance(value, Tensor) else value)


def _collect(key: str, value: Tensor | float) -> None:
    if _collector.values is not None:
        _collector.values.setdefault(key, []).append(value)


def start_collecting() -> None:
    _collector.values = {}


def finish_collecting(device: torch.device) -> dict[str, Tensor]:
    collected = _collector.values or {}
    _collector.values = None
    scalars = {}
    for key, values in collected.items():
        stacked = torch.stack([_as_tensor(value, device) for value in values])
        scalars[key] = stacked.sum() if key.startswith(ADDED_LOSSES) else stacked.mean(0)
    return scalars


def _as_tensor(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float32).flatten().squeeze()
    return torch.full((), float(value), device=device)
