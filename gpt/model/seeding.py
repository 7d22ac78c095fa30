"""Seeds made from a key, such as the step's number, so that no generator's state needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


def reseed(*key: object, device: torch.device = CPU) -> None:
    """Seed every global generator that a part might draw from."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(*key: object, device: torch.device = CPU) -> Iterator[None]:
    """Reseed, and afterwards put the generators back as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = [device] if device.type in ("cuda", "mps") else []
    try:
        with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
            reseed(*key, device=device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
