"""A seeded random order of any length, which is computed and never stored."""

import hashlib

import numpy as np

from gpt.data.mixture import Indices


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
