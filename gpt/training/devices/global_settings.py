"""Keep `gpt.train` and its siblings from depending on torch's global settings or changing them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from gpt.model.seeding import seeded
from gpt.training.devices.host_memory import HUGE_PAGES, stop_keeping_freed_memory


@contextmanager
def own_settings() -> Iterator[None]:
    """Run the block with torch's default settings, and restore the caller's afterwards."""
    backends: Any = torch.backends
    attributes = [
        (backends.cuda.matmul, "fp32_precision"),
        (backends.mkldnn.matmul, "fp32_precision"),
        (backends.cudnn.conv, "fp32_precision"),
        (backends.cudnn.rnn, "fp32_precision"),
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    ]
    with ExitStack() as stack:  # its callbacks run in reverse order
        for owner, name in attributes:
            stack.callback(setattr, owner, name, getattr(owner, name))
        precision = "highest"
        with suppress(RuntimeError):  # torch raises it if the caller has set `fp32_precision`
            precision = torch.get_float32_matmul_precision()
        stack.callback(torch.set_float32_matmul_precision, precision)
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if HUGE_PAGES not in os.environ:
            stack.callback(os.environ.pop, HUGE_PAGES, None)
        stack.callback(stop_keeping_freed_memory)
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_device, torch.cuda.current_device())
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))

        for kind in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
        with seeded("call"), torch.inference_mode(False):
            yield
