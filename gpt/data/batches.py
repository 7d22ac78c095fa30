"""Which sequences a step trains on. That follows from the step alone, so there is no state."""

from collections.abc import Sequence

import numpy as np

from gpt.config import Config
from gpt.data.mixture import Indices, interleave
from gpt.data.permutation import shuffled
from gpt.data.token_file import TokenFile
from gpt.data.unseen import ConsumedData, Unseen


def batch_at(
    step: int,
    files: Sequence[TokenFile],
    config: Config,
    rows: range,
    visits: Sequence[Sequence[ConsumedData]] = (),
) -> Indices:
    """Some rows of the global batch of `step` (from 1), each of context length + 1 tokens.

    A file's first epoch is what its `visits`, those of the model's earlier runs, have left unread.
    """
    length, weights = config.model.context_length, list(config.data.weights.values())
    positions = (step - 1) * config.train.batch_size + np.array(rows)
    batch = np.empty((len(rows), length + 1), np.int64)
    for number, (file, (own, turns)) in enumerate(zip(files, interleave(positions, weights))):
        unseen, whole = Unseen(len(file), visits[number] if visits else ()), Unseen(len(file))
        first = unseen.count(length)
        later, indices = np.divmod(turns - first, max(1, whole.count(length)))
        epochs, indices = np.maximum(later + 1, 0), np.where(turns < first, turns, indices)
        for epoch in np.unique(epochs):
            pool, chosen = whole if epoch else unseen, indices[epochs == epoch]
            if key := order_key(config, number, epoch):
                chosen = shuffled(chosen, pool.count(length), key)
            batch[own[epochs == epoch]] = file.rows(pool.starts(chosen, length), length)
    return batch


def order_key(config: Config, number: int, epoch: int = 0) -> str | None:
    """For the dataset at this place in the mixture. None if it is read in order."""
    key = f"{config.train.seed}/{epoch}" + (f"/{number}" if number else "")
    return key if config.data.shuffle else None
