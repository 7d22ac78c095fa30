"""From tokens to losses: the one that is minimised, and the one that is measured."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.model.loss import head_loss, token_losses, usual_chunk
from gpt.model.precision import autocast
from gpt.model.scalars import ADDED_LOSSES, finish_collecting, start_collecting
from gpt.model.transformer import GPT


class Objective(nn.Module):
    """The model with its loss, so that both are in the compiled graph and under DDP."""

    def __init__(self, model: GPT, dtype: torch.dtype = torch.float32, chunk: int = 256) -> None:
        super().__init__()
        self.model = model
        self.dtype, self.chunk = dtype, chunk

    def forward(self, batch: Tensor, scale: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """`scale` times what is minimised, summed over the tokens, and the scalars to log.

        `loss` is the cross-entropy alone, scaled and summed likewise. The rest are the parts'.
        """
        start_collecting()
        features, targets = self.model.features(batch[:, :-1]), batch[:, 1:].flatten()
        if (factors := self.model.last_matmul(features)) is None:
            loss = scale * _unfused_losses(self.model, features, targets).sum()
        else:
            rows, head = factors[0].flatten(0, 1), factors[1]
            loss = head_loss(rows, head, targets, scale, self.dtype, self.chunk, self.model.cap)
        scalars = finish_collecting(batch.device)

        total = loss
        for name, value in scalars.items():
            if name.startswith(ADDED_LOSSES):
                total = total + scale * len(targets) * value
        return total, {name: value.detach() for name, value in {"loss": loss, **scalars}.items()}


@torch.no_grad()
def cross_entropies(model: GPT, batch: Tensor, dtype: torch.dtype) -> Tensor:
    """Of each token that `batch` predicts, in fp32."""
    targets = batch[:, 1:].flatten()
    with autocast(batch.device, dtype):
        features = model.features(batch[:, :-1])
        if (factors := model.last_matmul(features)) is None:
            return _unfused_losses(model, features, targets)
    rows, head = factors[0].flatten(0, 1), factors[1]
    chunk = usual_chunk(batch.device, dtype)
    return token_losses(rows, head, targets, dtype, chunk, model.cap)


def _unfused_losses(model: GPT, features: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model.logits(features).flatten(0, 1).float(), targets, reduction="none")
