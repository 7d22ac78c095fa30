"""A narrow version of a model, on which checks take a second whatever the model's size."""

import functools
from contextlib import suppress

import torch

from gpt.config import ModelConfig
from gpt.model.build import build_model, construct
from gpt.model.passes import add_noise, fixed_ids, measuring
from gpt.model.size import network_factories
from gpt.model.transformer import GPT

WIDEST, HEAD_DIMS, LONGEST, VOCABULARY = 128, (8, 16, 32), 1024, 512


def tiny_config(config: ModelConfig) -> ModelConfig:
    """With all its layers and heads, as narrow as its parts allow. That may be the model itself."""
    return _narrowest(config, *network_factories(config))


def noisy_tiny_model(config: ModelConfig) -> GPT:
    """Zeros would hide what lies behind them, and a gain of one a missing factor."""
    model = build_model(tiny_config(config), 0)
    add_noise(model, 0.3, seed=0)
    return model


@functools.lru_cache(256)
def _narrowest(config: ModelConfig, *versions_of_its_parts: object) -> ModelConfig:
    lengths = {
        "context_length": min(config.context_length, LONGEST),
        "vocab_size": min(config.vocab_size, VOCABULARY),
    }
    narrow = [
        config.n_heads * n for n in HEAD_DIMS if n < config.head_dim and config.emb_dim > WIDEST
    ]
    for width in [*narrow, config.emb_dim]:
        small = config.model_copy(update=lengths | {"emb_dim": width})
        if small == config:
            break
        with suppress(Exception):  # if it is not about the sizes, the model itself raises it again
            model = construct(small, 0)
            with measuring(model), torch.no_grad():
                model(fixed_ids(1, small.context_length, small.vocab_size))
            return small
    return config
