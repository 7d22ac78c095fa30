"""Make a model from its config: its initial weights, and its size."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpt.config import ModelConfig
from gpt.errors import UserError, suggest
from gpt.model.feed_forward import FEED_FORWARDS, hidden_width
from gpt.model.norms import NORMS
from gpt.model.positions import POSITIONS
from gpt.model.transformer import GPT

Layer = nn.Linear | nn.Embedding


def _pytorch_init(
    tensor: Tensor, name: str, layer: Layer, config: ModelConfig, rng: torch.Generator
) -> None:
    if isinstance(layer, nn.Embedding):
        tensor.normal_(generator=rng)
    else:
        bound = 1 / math.sqrt(layer.in_features)
        tensor.uniform_(-bound, bound, generator=rng)


def _gpt2_init(
    tensor: Tensor, name: str, layer: Layer, config: ModelConfig, rng: torch.Generator
) -> None:
    if name.endswith(".bias"):
        tensor.zero_()
    elif name.endswith(".out.weight"):  # 2L of these add into the residual stream
        tensor.normal_(std=0.02 / math.sqrt(2 * config.n_layers), generator=rng)
    else:
        tensor.normal_(std=0.02, generator=rng)


class Init(NamedTuple):
    draw: Callable[[Tensor, str, Layer, ModelConfig, torch.Generator], None]
    embedding_deviation: float


INITS = {"pytorch": Init(_pytorch_init, 1.0), "gpt2": Init(_gpt2_init, 0.02)}

# The registry behind each key of the model's config that names a choice.
CHOICES: dict[str, Iterable[str]] = {
    "norm_type": NORMS,
    "positions": POSITIONS,
    "feed_forward": FEED_FORWARDS,
    "init": INITS,
}


def check_choices(config: ModelConfig, origin: object = "The config") -> None:
    for key, registry in CHOICES.items():
        if (value := getattr(config, key)) not in registry:
            raise UserError(f"{origin}: unknown model.{key} {value!r}. {suggest(value, registry)}")


def derive_seed(*key: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


@torch.no_grad()
def build_model(config: ModelConfig, seed: int) -> GPT:
    """A new model on the CPU.

    Each parameter has its own generator, keyed by its name, so swapping or adding a module leaves
    every other initial weight alone.
    """
    check_choices(config)
    model, init = GPT(config), INITS[config.init]
    for prefix, layer in model.named_modules():
        if isinstance(layer, Layer):
            for name, tensor in layer.named_parameters(prefix):
                rng = torch.Generator().manual_seed(derive_seed(seed, name))
                init.draw(tensor, name, layer, config, rng)
                if config.zero_init and prefix.endswith(".out"):
                    tensor.zero_()
    for scale in model.embedding_scale.parameters():
        # DyT's √d is meant for embeddings of deviation 0.02, and would saturate larger ones.
        scale.fill_(math.sqrt(config.emb_dim) * 0.02 / init.embedding_deviation)
    return model


@torch.no_grad()
def nudge(model: GPT, seed: int) -> GPT:
    """Move each weight up or down by one unit in the last place. Zeros would turn denormal."""
    for name, tensor in model.named_parameters():
        rng = torch.Generator().manual_seed(derive_seed(seed, name, "nudge"))
        tensor.copy_(tensor.nextafter(tensor * 2 * torch.randint(2, tensor.shape, generator=rng)))
    return model


def empty_model(config: ModelConfig) -> GPT:
    """A model with shapes but no storage."""
    check_choices(config)
    with torch.device("meta"):
        return GPT(config)


@functools.cache
def count_parameters(config: ModelConfig) -> int:
    return sum(tensor.numel() for tensor in empty_model(config).parameters())


def flops_per_token(config: ModelConfig) -> int:
    """Forward and backward: 6 per weight in a matrix product, plus attention over the context."""
    layers, width = config.n_layers, config.emb_dim
    feed_forward = (FEED_FORWARDS[config.feed_forward].inputs + 1) * hidden_width(config)
    weights = (layers * (4 * width + feed_forward) + config.vocab_size) * width
    return 6 * weights + 12 * layers * width * config.context_length
