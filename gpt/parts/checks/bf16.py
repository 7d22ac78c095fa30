"""Whether the user's parts can train in bf16. A part that was written in fp32 may not."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpt.config import ModelConfig
from gpt.data.batches import Batch
from gpt.errors import first_line
from gpt.model.objective import Objective
from gpt.model.passes import fixed_ids, gradients, without_reentry
from gpt.model.precision import autocast
from gpt.model.seeding import CPU, seeded
from gpt.model.size import has_only_our_parts, network_factories
from gpt.parts.tiny_model import noisy_tiny_model

MATMULS = {"__matmul__", "matmul", "mm", "bmm", "einsum", "tensordot", "linear"}
LARGE = 16  # from which bf16 is off by 0.06, as an angle must not be


class _CoarseConstants(TorchFunctionMode):
    """Notices a large value that is not learned and that autocast rounds, such as a position."""

    found = False

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in MATMULS and result.dtype == torch.bfloat16:
            is_learned = any(isinstance(x, Tensor) and x.requires_grad for x in (*args, result))
            self.found |= not is_learned and bool((result.abs() >= LARGE).any())
        return result


def bf16_obstacle(config: ModelConfig) -> str | None:
    """What goes wrong in bf16, if anything."""
    return None if has_only_our_parts(config) else _try_out(config, *network_factories(config))


@functools.lru_cache(256)
def _try_out(config: ModelConfig, *versions_of_its_parts: object) -> str | None:
    model = noisy_tiny_model(config)
    batch = fixed_ids(1, model.config.context_length + 1, model.config.vocab_size)
    try:
        with seeded("bf16"), torch.enable_grad(), without_reentry():
            with autocast(CPU, torch.bfloat16):
                loss, _ = Objective(model, torch.bfloat16)(
                    Batch.from_sequences(batch), torch.ones(())
                )
                with _CoarseConstants() as constants:
                    model(batch[:, :-1])
            gradients(model, loss)
    except Exception as error:  # a part can fail in any way
        return f"a part of yours fails in bf16 ({first_line(error)}). Convert with .type_as(x)"
    if constants.found:
        return (
            "a part of yours puts large constants, such as positions, through a matrix product, "
            "which bf16 would round. Multiply them with * or torch.outer"
        )
    return None
