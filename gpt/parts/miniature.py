"""A narrow version of a model, on which checks take a second whatever the model's size."""

import torch

from gpt.config import ModelConfig
from gpt.model.build import construct
from gpt.model.passes import fixed_ids, measuring
from gpt.model.size import has_only_our_parts

WIDEST, HEAD_DIM, LONGEST, VOCABULARY = 128, 8, 1024, 512


def miniature(config: ModelConfig) -> ModelConfig:
    """With all its layers and heads. It is the model itself if a part needs the real sizes."""
    narrow = config.n_heads * min(config.head_dim, HEAD_DIM)
    sizes = {
        "emb_dim": config.emb_dim if config.emb_dim <= WIDEST else narrow,
        "context_length": min(config.context_length, LONGEST),
        "vocab_size": min(config.vocab_size, VOCABULARY),
    }
    small = config.model_copy(update=sizes)
    if small == config or has_only_our_parts(config):
        return small
    try:
        with measuring(model := construct(small, 0)), torch.no_grad():
            model(fixed_ids(1, small.context_length, small.vocab_size))
    except Exception:  # if it is not about the sizes, the model itself raises it again
        return config
    return small
