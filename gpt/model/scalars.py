"""What parts add to the loss, and what they log. Outside a training step, both do nothing."""

import torch
from torch import Tensor

ADDED_LOSSES, PART_METRICS = "added_losses/", "part_metrics/"


class _Collector:
    values: dict[str, list[Tensor | float]] | None = None


_collector = _Collector()


def add_loss(name: str, value: Tensor) -> None:
    """Add a number to the mean cross-entropy that is minimised. Calls with one name add up."""
    _collect(ADDED_LOSSES + name, value)


def log_metric(name: str, value: Tensor | float) -> None:
    """Record a number at every step. Calls with one name are averaged."""
    _collect(PART_METRICS + name, value.detach() if isinstance(value, Tensor) else value)


def _collect(key: str, value: Tensor | float) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{key} should be one number, and has the shape {tuple(value.shape)}")
    if _collector.values is not None:
        _collector.values.setdefault(key, []).append(value)


def start_collecting() -> None:
    _collector.values = {}


def finish_collecting(device: torch.device) -> dict[str, Tensor]:
    collected, _collector.values = _collector.values or {}, None
    scalars = {}
    for key, values in collected.items():
        stacked = torch.stack([_as_scalar(value, device) for value in values])
        scalars[key] = stacked.sum() if key.startswith(ADDED_LOSSES) else stacked.mean()
    return scalars


def _as_scalar(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device, torch.float32).reshape(())
    return torch.full((), float(value), device=device)
