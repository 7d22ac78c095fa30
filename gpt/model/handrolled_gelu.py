"""GELU's tanh form in plain tensor operations."""

import math

import torch
from torch import Tensor

from gpt.model.feed_forward import FeedForward
from gpt.model.registry import register


@register("feed_forward", "handrolled_gelu")
class HandrolledGELU(FeedForward):
    def activation(self, x: Tensor) -> Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))
