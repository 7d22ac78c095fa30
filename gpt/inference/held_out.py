"""Loss on held-out tokens. It runs eagerly, so it never makes the training step recompile."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpt.config import Slice
from gpt.data.batches import Batch
from gpt.data.token_file import TokenFile
from gpt.model.objective import cross_entropies
from gpt.model.passes import measuring
from gpt.model.seeding import reseed
from gpt.model.transformer import GPT


@dataclass(frozen=True)
class HeldOutLoss:
    loss: float
    standard_error: float | None  # over sequences
    tokens: int

    @classmethod
    def from_sums(cls, sums: Tensor, length: int) -> "HeldOutLoss":
        count, total, squares = sums.tolist()
        mean = total / count
        spread = abs(squares / count - mean * mean)
        return cls(
            mean, math.sqrt(spread / (count - 1)) if count > 1 else None, int(count) * length
        )


def loss_sums(
    model: GPT,
    file: TokenFile,
    part: Slice,
    length: int,
    dtype: torch.dtype,
    shard: tuple[int, int] = (0, 1),
    carry_on: Callable[[float], bool] = lambda done: True,
) -> Tensor:
    """The count, sum and sum of squares of sequences' losses, for rank `shard[0]` of `shard[1]`.

    The batches are the same for any number of ranks, and only their owners change. Before each
    one, `carry_on` is told the fraction of the work that is done, and may end it.
    """
    device = model.device
    rows = max(1, (2048 if device.type == "cpu" else 8192) // length)
    count = file.count_sequences(length, part)
    sums = torch.zeros(3, dtype=torch.float64)

    rank, ranks = shard
    for first in range(0, count, rows)[rank::ranks]:
        if not carry_on(first / count):
            break
        indices = np.arange(first, min(first + rows, count))
        sequences = torch.from_numpy(file.sequences(indices, length, part.start))
        batch = Batch.from_sequences(sequences.to(device))
        with measuring(model):
            reseed("held out", first, device=device)
            losses = cross_entropies(model, batch, dtype)
        means = losses.cpu().double().view(-1, length).mean(1)
        sums += torch.stack([torch.ones_like(means), means, means.square()]).sum(1)
    return sums
