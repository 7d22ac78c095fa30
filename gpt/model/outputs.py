"""A sample of a model's logits, saved with its weights, to show that they still mean the same."""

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
POSITIONS, PROJECTIONS = 16, 3
# Rounding can tip a router or another sharp choice, but hardly in both sequences.
SEQUENCES = 2
TOLERANCE = 1e-4  # of the logits' spread
ROUNDING, ROUNDING_MARGIN = 2**-22, 10

Outputs = list[list[list[float]]]
"""For each sequence and each of some positions, the logits' spread and their projections."""

Forward = Callable[[Tensor], Tensor]


def record_outputs(model: GPT, twin: Forward | None = None) -> Outputs:
    """Those of the model, or of a twin in another library. Empty if they are not finite."""
    samples = [_sample(model, number, twin) for number in range(SEQUENCES)]
    if not np.isfinite(samples).all():
        return []
    return [[[float(f"{value:.7g}") for value in row] for row in sample] for sample in samples]


def computes(model: GPT, outputs: Outputs) -> bool:
    """Whether the model gives these outputs, as nearly as its rounding lets it."""
    return not outputs or any(_fits(model, n, np.array(saved)) for n, saved in enumerate(outputs))


def _fits(model: GPT, number: int, saved: NDArray[np.float64]) -> bool:
    found = _sample(model, number)
    if found.shape != saved.shape:
        return False
    errors, allowed = abs(found - saved).max(1), TOLERANCE * (saved[:, 0] + 0.01)
    if (errors <= allowed).all():
        return True
    # A model that has blown up, or that draws random numbers, differs more between devices.
    with with_noise(model, ROUNDING, seed=0):
        noise = abs(_sample(model, number, draw=1) - found).max()
    return bool((errors <= allowed + ROUNDING_MARGIN * noise).all())


def _logits_at(model: GPT, ids: Tensor, positions: list[int]) -> Tensor:
    features = model.features(ids)
    if (factors := model.last_matmul(features)) is None:
        return model.logits(features)[0, positions]
    return model.cap(factors[0][0, positions] @ factors[1].T)


@torch.no_grad()
def _sample(
    model: GPT, number: int, twin: Forward | None = None, draw: int = 0
) -> NDArray[np.float64]:
    length, vocabulary = min(model.config.context_length, LONGEST), model.config.vocab_size
    ids = fixed_ids(1, length, vocabulary, number).to(model.device)
    positions = sorted({(length - 1) * n // (POSITIONS - 1) for n in range(POSITIONS)})
    with measuring(model):
        reseed("outputs", draw, device=model.device)
        logits = twin(ids)[0, positions] if twin else _logits_at(model, ids, positions)
    centred = (values := logits.cpu().double()) - values.mean(1, keepdim=True)
    directions = 2 * fixed_ids(vocabulary, PROJECTIONS, 2).double() - 1
    projections = centred @ directions / math.sqrt(vocabulary)
    return torch.cat([centred.square().mean(1, keepdim=True).sqrt(), projections], 1).numpy()
