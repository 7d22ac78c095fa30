"""Check what we assume of a model whose weights have the shapes of several architectures.

Weights predict text best in the architecture that they were trained in. So the one that we assume
is scored on a sample of English, and so are its rivals, each of which differs in one setting.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpt.config import ModelConfig
from gpt.config.schema import VOCAB_SIZES
from gpt.data.tokenizer import load_tokenizer
from gpt.errors import UserError
from gpt.model.build import empty_model
from gpt.model.layouts import Weights
from gpt.model.registry import kind_of
from gpt.model.transformer import GPT

SAMPLE_TOKENS, ROW_TOKENS = 2048, 128
GROUPS = (2, 3, 4, 8, 32)  # a model of 16 groups also does better with 8 than with none
CLEAR_STANDARD_ERRORS = 4
NEGLIGIBLE_LOSS = 0.005


class Rival(NamedTuple):
    key: str
    """The setting that tells it from what we assume."""
    description: str
    apply: Callable[[GPT], None]
    must_lose: bool = False
    """Whether a tie leaves doubt. The others tie with the right architecture in small models."""


class Doubt(NamedTuple):
    keys: list[str]
    reason: str


@torch.no_grad()
def find_doubt(config: ModelConfig, weights: Weights, unstated: list[str]) -> Doubt | None:
    """Why `config` may be wrong in one of the `unstated` settings, if it may."""

    def new_model() -> GPT:
        model = empty_model(config)
        model.load_state_dict(weights, assign=True)  # so that all of them share the tensors
        return model.eval()

    try:
        assumed, rows = new_model(), _sample(config)
    except UserError:
        return Doubt(unstated, "GPT-2's vocabulary cannot be fetched to try it on text")
    if rows.max() >= config.vocab_size:
        return Doubt(unstated, "its vocabulary is too small to try it on text")
    own_losses = cache(lambda row: _losses(assumed, rows[row]))
    first_rows = range(math.ceil(ROW_TOKENS / (rows.size(1) - 1)))
    if not torch.cat(list(map(own_losses, first_rows))).mean() < math.log(config.vocab_size):
        if _is_untrained(assumed):  # then no architecture is its own
            return None
        return Doubt(unstated, "as the book's model it predicts English worse than guessing")
    for rival in _rivals(config):
        if rival.key in unstated:
            rival.apply(model := new_model())
            gaps = (_losses(model, row) - own_losses(number) for number, row in enumerate(rows))
            if not _is_ruled_out(rival, gaps):
                return Doubt(
                    [rival.key], f"it predicts text at least as well with {rival.description}"
                )
    return None


def _sample(config: ModelConfig) -> Tensor:
    """Rows of prose from Python's documentation, each with one more token to predict."""
    from pydoc_data.topics import topics

    tokenizer = load_tokenizer("bytes" if config.vocab_size == VOCAB_SIZES["bytes"] else "gpt2")
    words = topics["objects"].split() + topics["execmodel"].split()
    ids = torch.tensor(tokenizer.encode(" ".join(words))[: SAMPLE_TOKENS + 1].tolist())
    length = min(config.context_length, ROW_TOKENS)
    return ids.unfold(0, length + 1, length)


def _losses(model: GPT, row: Tensor) -> Tensor:
    return F.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="none")


def _is_untrained(model: GPT) -> bool:
    """Whether its head is a random matrix, whose largest singular value follows from its shape."""
    *_, head = (model.head or model.token_embedding).parameters()
    if_random = head.square().mean().sqrt() * sum(map(math.sqrt, head.shape))
    return bool(torch.linalg.matrix_norm(head, 2) <= 1.1 * if_random)


def _is_ruled_out(rival: Rival, gaps_by_row: Iterator[Tensor]) -> bool:
    """The gaps are its losses less ours. Rows are scored only until the answer is clear."""
    gaps = torch.empty(0)
    for more in gaps_by_row:
        gaps = torch.cat([gaps, more])
        is_worse = gaps.mean() > CLEAR_STANDARD_ERRORS * gaps.std() / math.sqrt(len(gaps))
        is_same = gaps.abs().mean() < NEGLIGIBLE_LOSS
        if len(gaps) >= ROW_TOKENS and (is_worse or is_same):
            return True
    return not rival.must_lose and not gaps.mean() < -NEGLIGIBLE_LOSS


def _rivals(config: ModelConfig) -> Iterator[Rival]:
    for groups in GROUPS:
        if config.emb_dim % groups == 0 and groups < config.emb_dim:
            apply = partial(_use_norm, F.layer_norm, groups)
            yield Rival("norm_type", f"a norm of {groups} groups", apply, must_lose=True)
    yield Rival("norm_type", "LayerNorm", partial(_use_norm, F.layer_norm, 1))
    yield Rival("norm_type", "RMSNorm", partial(_use_norm, F.rms_norm, 1))
    yield Rival("norm_eps", "an eps of 1e-8", partial(_set_in_parts, "norm", "eps", 1e-8))
    yield Rival("norm_placement", "each norm after its branch", _use_post_norm)
    yield Rival("activation", "ReLU", partial(_use_activation, F.relu))
    yield Rival("activation", "squared ReLU", partial(_use_activation, lambda x: F.relu(x) ** 2))
    yield Rival("activation", "ELU", partial(_use_activation, F.elu))
    yield Rival("activation", "SiLU", partial(_use_activation, F.silu))
    yield Rival(
        "attention_scale", "unscaled attention", partial(_set_in_parts, "attention", "scale", 1.0)
    )


def _parts(model: GPT, kind: str) -> list[Any]:
    return [module for module in model.modules() if kind_of(module) == kind]


def _set_in_parts(kind: str, name: str, value: float, model: GPT) -> None:
    for part in _parts(model, kind):
        setattr(part, name, value)


def _use_norm(function: Callable[..., Tensor], groups: int, model: GPT) -> None:
    def forward(norm: nn.Module, x: Tensor) -> Tensor:
        x = x.unflatten(-1, (groups, -1))
        x = function(x, x.shape[-1:], eps=model.config.norm_eps).flatten(-2)
        return x * getattr(norm, "weight", 1) + getattr(norm, "bias", 0)

    for norm in _parts(model, "norm"):
        norm.forward = partial(forward, norm)


def _use_post_norm(model: GPT) -> None:
    def forward(block: Any, x: Tensor, context: Any) -> Tensor:
        x = block.attention_norm(x + block.attention(x, context))
        return block.feed_forward_norm(x + block.feed_forward(x))

    for block in _parts(model, "block"):
        block.forward = partial(forward, block)


def _use_activation(function: Callable[[Tensor], Tensor], model: GPT) -> None:
    """With hooks around GELU, as a mixture of experts has no method for it."""
    hidden: list[Tensor] = []
    for part in _parts(model, "feed_forward"):
        part.up.register_forward_hook(lambda _, __, output: hidden.append(output))
        part.out.register_forward_pre_hook(lambda _, given: (function(hidden.pop()), *given[1:]))
