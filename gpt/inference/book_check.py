"""Check the settings that a model in the book's layout does not state and its weights do not show.

Weights predict text best in the architecture that they were trained in. So we measure the loss on
a sample of English with the book's settings, and with alternatives that each change one of them.
"""

import json
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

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
from gpt.model.weights import first_mismatch

SAMPLE_TOKENS = 2048
ROW_TOKENS = 128
GROUPS = (2, 3, 4, 8, 32)  # a model of 16 groups also does better with 8 than with none
# Others, such as leaky ReLU or tanh, show up because one of these fits them better than GELU.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "ReLU": F.relu,
    "squared ReLU": lambda x: F.relu(x) ** 2,
    "SiLU": F.silu,
    "ELU": F.elu,
}
CLEAR_STANDARD_ERRORS = 4
NEGLIGIBLE_LOSS = 0.005

OTHER_NORMS_HINT = (
    'Other values of norm_type are "shifted_rmsnorm" and, for N groups of each token\'s own '
    'channels, {"name": "group_norm", "groups": N}.'
)
OWN_CODE_HINT = "For an architecture that gptlab lacks, use the code that trained the model."


class Alternative(NamedTuple):
    key: str
    description: str
    apply: Callable[[GPT], None]
    must_lose: bool = False
    """Whether a tie is refused too. In small models, most alternatives tie with the true one."""


@torch.no_grad()
def check_unstated_settings(config: ModelConfig, weights: Weights, stated: dict[str, Any]) -> None:
    """Refuse the model if it may differ from the book's in a setting that is not `stated`."""
    assumed = {
        "norm_type": str(config.norm_type),
        "norm_eps": config.norm_eps,
        "norm_placement": "pre",
        "activation": "gelu",
        "attention_scale": config.head_dim**-0.5,
    }
    unstated = [key for key in assumed if stated.get(key) is None]
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if not unstated or first_mismatch(shapes, empty_model(config).state_dict()):
        return  # wrong shapes get their own message when the model is built
    weights = {name: tensor.float() for name, tensor in weights.items()}

    def new_model() -> GPT:
        model = empty_model(config)
        model.load_state_dict(weights, assign=True)  # so that all the models share the tensors
        return model.eval()

    def refuse(keys: list[str], reason: str) -> NoReturn:
        statement = json.dumps({key: assumed[key] for key in keys})[1:-1]
        hints = f"{OTHER_NORMS_HINT} {OWN_CODE_HINT}" if "norm_type" in keys else OWN_CODE_HINT
        raise UserError(
            f"The model's JSON file does not state its {', '.join(keys)}, and {reason}. Add what "
            f"it was trained with. As in the book, that is {statement}. {hints}"
        )

    try:
        rows = _sample(config)
    except UserError:
        refuse(unstated, "GPT-2's vocabulary cannot be fetched to try it on text")
    if rows.max() >= config.vocab_size:
        refuse(unstated, "its vocabulary is too small to try it on text")

    baseline = new_model()
    baseline_losses = cache(lambda number: _losses(baseline, rows[number]))
    first_rows = range(math.ceil(ROW_TOKENS / (rows.size(1) - 1)))
    loss = torch.cat([baseline_losses(number) for number in first_rows]).mean()
    if not loss < math.log(config.vocab_size):
        if _is_untrained(baseline):  # any architecture suits random weights
            return
        refuse(unstated, "as the book's model it predicts English worse than guessing")

    for alternative in _alternatives(config):
        if alternative.key not in unstated:
            continue
        model = new_model()
        alternative.apply(model)
        gaps = (_losses(model, row) - baseline_losses(number) for number, row in enumerate(rows))
        if not _is_ruled_out(alternative, gaps):
            reason = f"it predicts text at least as well with {alternative.description}"
            refuse([alternative.key], reason)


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


def _is_ruled_out(alternative: Alternative, gaps_by_row: Iterator[Tensor]) -> bool:
    """A gap is its loss minus the baseline's. Rows are scored only until the answer is clear."""
    gaps = torch.empty(0)
    for more in gaps_by_row:
        gaps = torch.cat([gaps, more])
        is_worse = gaps.mean() > CLEAR_STANDARD_ERRORS * gaps.std() / math.sqrt(len(gaps))
        is_same = gaps.abs().mean() < NEGLIGIBLE_LOSS
        if len(gaps) >= ROW_TOKENS and (is_worse or is_same):
            return True
    return not alternative.must_lose and not gaps.mean() < -NEGLIGIBLE_LOSS


def _alternatives(config: ModelConfig) -> Iterator[Alternative]:
    for groups in GROUPS:
        if config.emb_dim % groups == 0 and groups < config.emb_dim:
            apply = partial(_use_norm, F.layer_norm, groups)
            yield Alternative("norm_type", f"a norm of {groups} groups", apply, must_lose=True)
    yield Alternative("norm_type", "LayerNorm", partial(_use_norm, F.layer_norm, 1))
    yield Alternative("norm_type", "RMSNorm", partial(_use_norm, F.rms_norm, 1))
    yield Alternative("norm_eps", "an eps of 1e-8", partial(_set, "norm", "eps", 1e-8))
    yield Alternative("norm_placement", "each norm after its branch", _use_post_norm)
    for name, function in ACTIVATIONS.items():
        yield Alternative("activation", name, partial(_use_activation, function))
    unscaled = partial(_set, "attention", "scale", 1.0)
    yield Alternative("attention_scale", "unscaled attention", unscaled)


def _parts(model: GPT, kind: str) -> list[Any]:
    return [module for module in model.modules() if kind_of(module) == kind]


def _set(kind: str, name: str, value: float, model: GPT) -> None:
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
    """Hooks bypass GELU, because a mixture of experts has no `activation` method to replace."""
    hidden: list[Tensor] = []
    for part in _parts(model, "feed_forward"):
        part.up.register_forward_hook(lambda _, __, output: hidden.append(output))
        part.out.register_forward_pre_hook(lambda _, given: (function(hidden.pop()), *given[1:]))
