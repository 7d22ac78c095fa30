"""Which sequences a step trains on. That follows from the step alone, so there is no state."""

import hashlib
from collections.abc import Sequence

import numpy as np

from gpt.config import Config
from gpt.data.mixture import Indices, deal
from gpt.data.token_file import TokenFile


def batch_at(step: int, files: Sequence[TokenFile], config: Config, rows: range) -> Indices:
    """Some rows of the global batch of `step` (from 1), each of context length + 1 tokens."""
    length, weights = config.model.context_length, list(config.data.weights.values())
    positions = (step - 1) * config.train.batch_size + np.array(rows)
    batch = np.empty((len(rows), length + 1), np.int64)
    for number, (file, (own, turns)) in enumerate(zip(files, deal(positions, weights))):
        count = file.count_sequences(length)
        epochs, indices = np.divmod(turns, count)
        for epoch in np.unique(epochs) if config.data.shuffle else ():
            key = f"{config.train.seed}/{epoch}" + (f"/{number}" if number else "")
            indices[epochs == epoch] = shuffled(indices[epochs == epoch], count, key)
        batch[own] = file.sequences(indices, length)
    return batch


def shuffled(indices: Indices, count: int, key: str) -> Indices:
    """Where a keyed permutation of range(count) sends `indices`, computed without building it.

    A Feistel network permutes the numbers of an even bit length. Applying it again to whatever
    lands outside the range leaves a permutation of the range.
    """
    half = max(4, -(-count.bit_length() // 2))
    low = (1 << half) - 1
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest()[:48], "<u8")
    values = indices.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & low
        for round_key in round_keys:
            mixed = (right + round_key) * 0x9E3779B97F4A7C15  # 2^64 over the golden ratio
            mixed = (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15
            left, right = right, left ^ (mixed >> (64 - half))
        values[pending] = (left << half) | right
        pending = values >= count
    return values.astype(np.int64)
