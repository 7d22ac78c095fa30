"""Bring a checkpoint's tensors to the host without making any rank wait for them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor


class HostCopy:
    """From a CUDA GPU, it copies into pinned buffers that every checkpoint uses again."""

    def __init__(self) -> None:
        self.pinned: dict[str, Tensor] = {}

    def start(self, tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
        """Returns a function that waits for the copies, which last until the next `start`.

        The GPU makes them before any work that is queued later, so training can go on at once.
        """
        if not any(tensor.is_cuda for tensor in tensors.values()):
            is_mixed = not all(tensor.is_cpu for tensor in tensors.values())
            copies = {name: tensor.to("cpu", copy=is_mixed) for name, tensor in tensors.items()}
            return lambda: copies

        self.pinned = {name: self.pinned[name] for name in self.pinned.keys() & tensors.keys()}
        for name, tensor in tensors.items():
            if name not in self.pinned or self.pinned[name].shape != tensor.shape:
                self.pinned[name] = torch.empty_like(tensor, device="cpu", pin_memory=True)
            self.pinned[name].copy_(tensor, non_blocking=True)
        copied = torch.cuda.Event(blocking=True)
        copied.record()

        def wait() -> dict[str, Tensor]:
            copied.synchronize()
            return self.pinned

        return wait
