"""Each part gets and returns what it should, and none is bypassed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.data.batches import Batch
from gpt.errors import UserError
from gpt.model.objective import Objective
from gpt.model.passes import keeping_buffers
from gpt.model.registry import kind_of
from gpt.model.seeding import seeded
from gpt.model.transformer import GPT
from gpt.parts.checks.probing import (
    WithoutDropout,
    describe,
    is_close,
    probe_logits,
    watching_parts,
)


def check_wiring(model: GPT, ids: Tensor) -> None:
    """Each part returns what the next one expects, and none that the config names is bypassed."""
    config, positions, rotations = model.config, model.position_embedding, []

    def check_shape(part: nn.Module, output: Any) -> None:
        wanted = (*ids.shape, config.vocab_size if kind_of(part) == "head" else config.emb_dim)
        found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if found != wanted and (kind_of(part) != "norm" or isinstance(found, str)):
            raise UserError(
                f"{describe(model, part)} returns {found}, where a tensor of {wanted} is needed. "
                "Return that alone, and pass any loss to gpt.add_loss."
            )

    def watched(*arguments: Any) -> Callable[[Tensor], Tensor]:
        def rotate(heads: Tensor) -> Tensor:
            rotations.append(heads)
            return rotation(*arguments)(heads)

        return rotate

    has_rotation = hasattr(positions, "rotation")
    if has_rotation:
        rotation: Any = positions.rotation
        vars(positions)["rotation"] = watched
    with keeping_buffers(model), watching_parts(model, check_shape), seeded("wiring"):
        model(ids)
    vars(positions).pop("rotation", None)
    if has_rotation and not rotations:
        raise UserError(
            f"model.positions is {config.positions}, but no layer applies it, so the model would "
            f"have no positions. In model.block {config.block} and model.attention "
            f"{config.attention}, take a `context`, and pass queries and keys through "
            "context.rotate. Or set model.positions to learned."
        )


def check_fused_loss(model: GPT, ids: Tensor) -> None:
    batch, logits = torch.cat([ids, ids[:, :1]], 1), probe_logits(model, ids)
    with keeping_buffers(model), seeded("causal"), WithoutDropout():
        fused = Objective(model)(Batch.from_sequences(batch), torch.tensor(1 / ids.numel()))[1][
            "loss"
        ]
    if not is_close(fused, F.cross_entropy(logits.float().mT, batch[:, 1:])):
        raise UserError(
            "The loss that would be trained is not that of the model's logits, because the fused "
            "loss does not call GPT.forward or GPT.logits. Make your change a `head` part."
        )
