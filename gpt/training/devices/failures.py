"""Turn running out of memory, or a failed compilation, into a message with a remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gpt.config import Config
from gpt.errors import UserError, first_line
from gpt.training.devices.microbatch import microbatch_size
from gpt.training.devices.world import World

OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "bad_alloc")


class OutOfMemoryError(UserError):
    pass


@contextmanager
def explain_failures(
    config: Config, world: World, depends_on_microbatch: bool = False
) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise UserError(
                f"torch.compile failed ({first_line(error)}). Add --set train.compile=false."
            ) from error
        has_a_sign = any(sign in str(error) for sign in OUT_OF_MEMORY_SIGNS)
        if not has_a_sign and not isinstance(error, MemoryError):
            raise
        size = microbatch_size(config, world.size, world.device)
        remedy = f"Try --set train.microbatch_size={size // 2}"
        remedy += ", in a new run." if depends_on_microbatch else ", which gives the same result."
        if size == 1:
            remedy = "Use a smaller model or context, or a device with more memory."
        raise OutOfMemoryError(
            f"Out of memory with a train.microbatch_size of {size}. {remedy}"
        ) from error
