"""The same function in plainer parts, for which transformers may have a stock class."""

import torch

from gpt.config import ModelConfig
from gpt.config.choice import Choice
from gpt.model.embeddings import LowRankEmbedding, LowRankHead
from gpt.model.layouts import Weights
from gpt.model.registry import is_ours
from gpt.model.transformer import GPT


@torch.no_grad()
def plain_twin(model: GPT) -> tuple[ModelConfig, Weights]:
    """Low-rank factors are multiplied out, and one group of channels is LayerNorm."""
    config, weights = model.config, dict(model.state_dict())
    ends = [("embedding", "token_embedding", "table"), ("head", "head", "linear")]
    for key, name, plain in ends:
        if type(part := getattr(model, name)) in (LowRankEmbedding, LowRankHead):
            weights = {k: v for k, v in weights.items() if not k.startswith(f"{name}.")}
            weights[f"{name}.weight"] = part.full_weight()
            config = config.model_copy(update={key: Choice(plain)})
    norm = config.norm_type
    if norm == "group_norm" and norm.options == {"groups": 1} and is_ours("norm", norm):
        config = config.model_copy(update={"norm_type": Choice("pytorch_layernorm")})
    return config, weights


def with_all_heads(config: ModelConfig, weights: Weights) -> tuple[ModelConfig, Weights]:
    """For a class without grouped queries, each head gets a copy of its keys and values."""
    weights, copies = dict(weights), config.n_heads // config.kv_heads
    for name in [name for name in weights if ".attention.kv." in name]:
        shared = weights.pop(name).unflatten(0, (-1, config.head_dim))
        own = shared.repeat_interleave(copies, 0).flatten(0, 1)
        queries = weights.pop(name.replace(".kv.", ".q."))
        weights[name.replace(".kv.", ".qkv.")] = torch.cat([queries, own])
    return config.model_copy(update={"n_kv_heads": None}) if copies > 1 else config, weights
