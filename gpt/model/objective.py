"""From a Batch to its loss, and to the other numbers that a step logs.

Shapes: B sequences of T tokens, width D, a vocabulary of V.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import TrainConfig
from gpt.data.batches import IGNORE_INDEX, Batch
from gpt.model.loss import head_loss, token_losses, usual_chunk
from gpt.model.precision import autocast
from gpt.model.registry import register
from gpt.model.scalars import ADDED_LOSSES, finish_collecting, start_collecting
from gpt.model.transformer import GPT

Scalars = dict[str, Tensor]


class Prediction(NamedTuple):
    """What a `loss` part gets from the model."""

    model: GPT
    features: Tensor
    """(B, T, D): the input of the model's head."""
    cross_entropy: Tensor
    """`scale` times the sum over the scored tokens."""

    def logits(self) -> Tensor:
        """(B, T, V). They take much memory, which the cross-entropy does without."""
        return self.model.logits(self.features)


Loss = Callable[[Prediction, Batch, Tensor], Tensor]
"""From a prediction, its batch and `scale` to what training minimises."""


@register("loss", "cross_entropy")
class CrossEntropy:
    """`Objective` has computed it already, because every run logs it."""

    def __init__(self, config: TrainConfig | None = None) -> None: ...

    def __call__(self, prediction: Prediction, batch: Batch, scale: Tensor) -> Tensor:
        return prediction.cross_entropy


class Objective(nn.Module):
    """The model together with its loss, so that torch.compile and DDP cover both."""

    def __init__(
        self,
        model: GPT,
        dtype: torch.dtype = torch.float32,
        chunk: int = 256,
        loss: Loss | None = None,
    ) -> None:
        """`chunk` is the most rows of logits to hold at once. 0 means all of them."""
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.chunk = chunk
        self.loss = loss or CrossEntropy()

    def forward(self, batch: Batch, scale: Tensor) -> tuple[Tensor, Scalars]:
        """Returns what to minimise, and the numbers to log.

        A step adds up its microbatches' losses, so each is a sum over tokens, times a `scale`
        that turns the step's sum into a mean. The logged `loss` is the cross-entropy alone. Any
        module can log a further number by calling `gpt.log_metric` in its `forward`.
        """
        start_collecting()
        features = _features(self.model, batch)
        cross_entropy = self._cross_entropy(features, batch.targets.flatten(), scale)
        total = self.loss(Prediction(self.model, features, cross_entropy), batch, scale)
        scalars = finish_collecting(features.device)

        # Losses from `gpt.add_loss` are means over the tokens, so multiply them by the count.
        for name, value in scalars.items():
            if name.startswith(ADDED_LOSSES):
                scored_tokens = (batch.targets != IGNORE_INDEX).sum()
                total = total + scale * scored_tokens * value

        scalars = {"loss": cross_entropy, **scalars}
        return total, {name: value.detach() for name, value in scalars.items()}

    def _cross_entropy(self, features: Tensor, targets: Tensor, scale: Tensor) -> Tensor:
        """Where the head ends in a matmul, that is fused with the loss to save memory."""
        operands = self.model.last_matmul(features)
        if operands is None:
            return scale * _unfused_losses(self.model, features, targets).sum()
        rows, head = operands
        rows = rows.flatten(0, 1)
        return head_loss(rows, head, targets, scale, self.dtype, self.chunk, self.model.cap)


@torch.no_grad()
def cross_entropies(model: GPT, batch: Batch, dtype: torch.dtype) -> Tensor:
    """For evaluation: the (B x T,) fp32 loss of each target. One that is not scored gets 0."""
    targets, device = batch.targets.flatten(), batch.inputs.device
    with autocast(device, dtype):
        features = _features(model, batch)
        operands = model.last_matmul(features)
        if operands is None:
            return _unfused_losses(model, features, targets)
    rows, head = operands
    rows = rows.flatten(0, 1)
    return token_losses(rows, head, targets, dtype, usual_chunk(device, dtype), model.cap)


def _features(model: GPT, batch: Batch) -> Tensor:
    return model.features(batch.inputs, positions=batch.positions, document_ids=batch.document_ids)


def _unfused_losses(model: GPT, features: Tensor, targets: Tensor) -> Tensor:
    logits = model.logits(features).flatten(0, 1).float()
    return F.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="none")
