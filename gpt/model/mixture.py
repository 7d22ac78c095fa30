"""A mixture of experts. Shapes: N tokens of width D, each sent to K of E experts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model.grouped import GroupedLinear, group_ends
from gpt.model.precision import is_autocasting, matmul_dtype
from gpt.model.registry import register
from gpt.model.scalars import add_loss, log_metric


class _Permute(torch.autograd.Function):
    """x[order], with a lookup as its backward pass. Autograd would use a much slower scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, None, None]:
        return d_result.index_select(0, ctx.saved_tensors[0]), None, None


@register("feed_forward", "mixture")
class Mixture(nn.Module):
    """Each expert is a whole GELU network. No token is dropped, however many choose one expert."""

    def __init__(
        self,
        config: ModelConfig,
        layer: int | None = None,
        experts: int = 6,
        active: int = 2,
        balance: float = 0.005,
    ) -> None:
        super().__init__()
        if not 1 <= active <= experts <= 1024 or balance < 0:
            raise UserError(
                f"model.feed_forward has {active} active of {experts} experts and a balance of "
                f"{balance}. Keep 1 ≤ active ≤ experts ≤ 1,024, and the balance at 0 or more."
            )
        self.experts = experts
        self.active = active
        self.balance = balance
        self.label = f"use of experts, block {(layer or 0) + 1}"
        width = config.emb_dim
        self.hidden = 4 * width
        self.router = nn.Linear(width, experts, bias=False)
        self.up = GroupedLinear(experts, width, self.hidden, config.bias)
        self.out = GroupedLinear(experts, self.hidden, width, config.bias)

        matrices = 2 * width * self.hidden
        biases = width + self.hidden if config.bias else 0
        self.idle_parameters = (experts - active) * (matrices + biases)
        self.flops_per_token = 6 * (active * matrices + width * experts)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        dtype = matmul_dtype(x)
        # Autocast is off, so that the experts are chosen in fp32.
        with torch.autocast(x.device.type if is_autocasting(x) else "cpu", enabled=False):
            logits = self.router(tokens.to(self.router.weight.dtype))  # (N, E)
            choices = logits.detach().topk(self.active).indices  # (N, K)
            is_chosen = choices[..., None] == torch.arange(self.experts, device=x.device)
            gates = (logits[:, None] * is_chosen).sum(-1).softmax(-1)
            counts = is_chosen.sum((0, 1))
            if self.training:
                self._add_balance_loss(counts / len(tokens), logits.softmax(-1).mean(0))

            # Make K copies of each token, sort them by expert, run the experts and sort them back.
            owners, order = choices.flatten().sort(stable=True)
            inverse = order.argsort()
            ends = group_ends(counts, dtype, x.size(-1), self.hidden)
            copies = tokens.to(dtype)[:, None].expand(-1, self.active, -1).flatten(0, 1)
            rows = self.up(_Permute.apply(copies, order, inverse), owners, ends)
            rows = self.out(F.gelu(rows, approximate="tanh"), owners, ends)
            results = _Permute.apply(rows, inverse, order).unflatten(0, (-1, self.active))
            return (results * gates[..., None]).sum(1).to(dtype).view(x.shape)

    def _add_balance_loss(self, usage: Tensor, probabilities: Tensor) -> None:
        """`usage` is the fraction of tokens that each expert gets. Even use gives imbalance K."""
        imbalance = self.experts * (usage * probabilities).sum()
        if self.balance:
            add_loss("balance", self.balance * imbalance)
        log_metric("imbalance", imbalance)
        log_metric(self.label, usage)
