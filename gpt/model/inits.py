"""How weights start. An init fills one tensor at a time, from a generator that is seeded for it."""

import math

from torch import Tensor, nn

from gpt.config import ModelConfig
from gpt.model.registry import register
from gpt.model.roles import Role


@register("init", "pytorch")
class PyTorchInit:
    embedding_deviation = 1.0

    def __init__(self, config: ModelConfig) -> None: ...

    def __call__(self, tensor: Tensor, role: Role) -> None:
        if isinstance(role.layer, nn.Embedding):
            tensor.normal_()
        else:
            bound = 1 / math.sqrt(role.fan_in)
            tensor.uniform_(-bound, bound)


@register("init", "gpt2")
class GPT2Init:
    embedding_deviation = 0.02

    def __init__(self, config: ModelConfig) -> None:
        self.branches = 2 * config.n_layers

    def __call__(self, tensor: Tensor, role: Role) -> None:
        if role.is_bias:
            tensor.zero_()
        else:
            tensor.normal_(std=0.02 / math.sqrt(self.branches) if role.is_output else 0.02)
