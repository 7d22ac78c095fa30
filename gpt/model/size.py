"""A model's parameters and its work."""

import functools
from typing import NamedTuple

from torch import nn

from gpt.config import ModelConfig
from gpt.config.choice import NETWORK_KINDS, Factory, chosen
from gpt.model.build import construct, empty_model
from gpt.model.registry import factory_of, is_ours


class _Size(NamedTuple):
    parameters: int
    active_parameters: int
    flops_per_token: int


def count_parameters(config: ModelConfig) -> int:
    return _size(config).parameters


def count_active_parameters(config: ModelConfig) -> int:
    """Without those that a part says a token does not pass through."""
    return _size(config).active_parameters


def flops_per_token(config: ModelConfig) -> int:
    """Forward and backward: 6 per weight in a matrix product, plus attention over the context."""
    return _size(config).flops_per_token


def has_only_our_parts(config: ModelConfig) -> bool:
    return all(is_ours(kind, chosen(config, kind)) for kind in NETWORK_KINDS)


def network_factories(config: ModelConfig) -> list[Factory]:
    """For a cache's key. A config names its parts, and a notebook can define a name anew."""
    return [factory_of(kind, chosen(config, kind)) for kind in NETWORK_KINDS]


def _size(config: ModelConfig) -> _Size:
    return _measure(config, *network_factories(config))


@functools.lru_cache(256)
def _measure(config: ModelConfig, *versions_of_its_parts: object) -> _Size:
    model = empty_model(config) if has_only_our_parts(config) else construct(config, 0)
    attention = 12 * config.n_layers * config.emb_dim * config.context_length
    tied_head = 6 * config.vocab_size * config.emb_dim if config.tie_weights else 0
    parameters = sum(tensor.numel() for tensor in model.parameters())
    idle = sum(getattr(module, "idle_parameters", 0) for module in model.modules())
    return _Size(parameters, parameters - idle, _flops(model) + attention + tied_head)


def _flops(module: nn.Module) -> int:
    """A module that does not use each of its matrices once for each token says what it costs."""
    if hasattr(module, "flops_per_token"):
        return int(module.flops_per_token)  # type: ignore[arg-type]
    own = [] if isinstance(module, nn.Embedding) else module.parameters(recurse=False)
    return 6 * sum(p.numel() for p in own if p.ndim > 1) + sum(map(_flops, module.children()))
