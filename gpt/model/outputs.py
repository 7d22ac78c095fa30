"""A sample of a model's logits, saved with its weights to detect a later change in the code."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt.model.passes import fixed_ids, measuring, with_noise
from gpt.model.seeding import reseed
from gpt.model.transformer import GPT

LONGEST = 1024
POSITIONS = 16
PROJECTIONS = 3
# Rounding can flip a router's choice in one sequence, but is unlikely to do so in both.
SEQUENCES = 2
TOLERANCE = 1e-4  # as a fraction of the logits' standard deviation
ROUNDING = 2**-22
ROUNDING_MARGIN = 10

Outputs = list[list[list[float]]]
"""By sequence and position: the logits' standard deviation, and a few random projections."""

Forward = Callable[[Tensor], Tensor]


def record_outputs(model: GPT, twin: Forward | None = None) -> Outputs:
    """Sample the model, or `twin`, its copy in another library. Empty if logits are not finite."""
    samples = [_sample(model, number, twin) for number in range(SEQUENCES)]
    if not np.isfinite(samples).all():
        return []
    return [[[float(f"{value:.7g}") for value in row] for row in sample] for sample in samples]


def computes(model: GPT, outputs: Outputs) -> bool:
    """Whether the model gives these outputs, up to rounding."""
    return not outputs or any(
        _matches(model, n, np.array(saved)) for n, saved in enumerate(outputs)
    )


def _matches(model: GPT, number: int, saved: NDArray[np.float64]) -> bool:
    found = _sample(model, number)
    if found.shape != saved.shape:
        return False
    errors = abs(found - saved).max(1)
    allowed = TOLERANCE * (saved[:, 0] + 0.01)
    if (errors <= allowed).all():
        return True
    # A model that has diverged, or that draws random numbers, differs more between devices.
    with with_noise(model, ROUNDING, seed=0):
        noise = abs(_sample(model, number, draw=1) - found).max()
    return bool((errors <= allowed + ROUNDING_MARGIN * noise).all())


def _logits_at(model: GPT, ids: Tensor, positions: list[int]) -> Tensor:
    features = model.features(ids)
    factors = model.last_matmul(features)
    if factors is None:
        return model.logits(features)[0, positions]
    inputs, weight = factors
    return model.cap(inputs[0, positions] @ weight.T)


@torch.no_grad()
def _sample(
    model: GPT, number: int, twin: Forward | None = None, draw: int = 0
) -> NDArray[np.float64]:
    length = min(model.config.context_length, LONGEST)
    vocabulary = model.config.vocab_size
    ids = fixed_ids(1, length, vocabulary, number).to(model.device)
    positions = sorted({(length - 1) * n // (POSITIONS - 1) for n in range(POSITIONS)})
    with measuring(model):
        reseed("outputs", draw, device=model.device)
        logits = twin(ids)[0, positions] if twin else _logits_at(model, ids, positions)
    logits = logits.cpu().double()
    centred = logits - logits.mean(1, keepdim=True)
    directions = 2 * fixed_ids(vocabulary, PROJECTIONS, 2).double() - 1
    projections = centred @ directions / math.sqrt(vocabulary)
    return torch.cat([centred.square().mean(1, keepdim=True).sqrt(), projections], 1).numpy()
