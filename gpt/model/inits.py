"""Weight initialisation. An init fills one tensor at a time, with a seed set for that tensor."""

import math

from torch import Tensor, nn

from gpt.config import ModelConfig
from gpt.errors import UserError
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


@register("init", "fan_in")
class FanInInit:
    """Normal weights of variance `variance` / fan-in, embeddings of variance 1 and zero biases."""

    embedding_deviation = 1.0

    def __init__(self, config: ModelConfig, variance: float = 1.0, zero_head: bool = False) -> None:
        if variance <= 0:
            raise UserError(f"model.init.variance is {variance}. Make it positive.")
        if zero_head and config.tie_weights:
            raise UserError("model.init.zero_head needs a head. Set model.tie_weights to false.")
        self.variance = variance
        self.zero_head = zero_head

    def __call__(self, tensor: Tensor, role: Role) -> None:
        if role.is_bias or (self.zero_head and role.kind == "head"):
            tensor.zero_()
        elif isinstance(role.layer, nn.Embedding):
            tensor.normal_()
        else:
            tensor.normal_(std=math.sqrt(self.variance / role.fan_in))
