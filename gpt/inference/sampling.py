"""Generate text, a token at a time."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt.data.tokenizer import Tokenizer
from gpt.errors import UserError
from gpt.model.attention import KVCache
from gpt.model.seeding import seeded
from gpt.model.transformer import GPT
from gpt.parts.checks.traits import is_incremental


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 100
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0


def stream_text(model: GPT, tokenizer: Tokenizer, prompt: str, how: Sampling) -> Iterator[str]:
    """The continuation of `prompt`. An empty one starts a new document."""
    ids = tokenizer.encode(prompt).tolist() or [tokenizer.end_of_text]
    if max(ids) >= model.config.vocab_size:
        raise UserError(f"Token {max(ids)} is beyond this model's vocabulary. Change the prompt.")
    cached = is_incremental(model.config)
    # A character's bytes can be spread over several tokens.
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    is_text = torch.tensor([bool(symbol) for symbol in tokenizer.symbols])
    is_text[tokenizer.end_of_text] = True
    for token in generate(model, ids, tokenizer.end_of_text, how, cached=cached, is_text=is_text):
        if token in tokenizer.other_ends:
            break
        yield decoder.decode(tokenizer.to_bytes([token]))
    yield decoder.decode(b"", final=True)


@torch.no_grad()
def generate(
    model: GPT,
    prompt: list[int],
    end_of_text: int,
    how: Sampling,
    *,
    cached: bool = True,
    is_text: Tensor | None = None,
) -> Iterator[int]:
    """Only the ids that `is_text` marks are drawn. By default, all ids up to `end_of_text` are."""
    if is_text is None:
        is_text = torch.ones(end_of_text + 1, dtype=torch.bool)
    window = model.config.context_length
    device = model.device
    rng = torch.Generator().manual_seed(how.seed)
    ids = list(prompt)
    cache = KVCache()
    for _ in range(how.max_tokens):
        # Once the window slides, every token has a new position and the cache is of no use.
        if len(ids) > window:
            cache = KVCache()
        unread = torch.tensor([ids[-window:][cache.get_seq_length() :]], device=device)
        with seeded(how.seed, len(ids), device=device):
            features = model.features(unread, cache if cached else None)
            logits = model.logits(features[:, -1:] if cached else features)[0, -1]
        logits = logits[: len(is_text)].cpu()
        token = choose(logits.masked_fill(~is_text[: len(logits)], -torch.inf), how, rng)
        if token == end_of_text:
            return
        ids.append(token)
        yield token


def choose(logits: Tensor, how: Sampling, rng: torch.Generator) -> int:
    if not logits.max().isfinite():
        raise UserError("This model's logits are not finite. Use an earlier checkpoint.")
    if how.temperature == 0:
        return int(logits.argmax())
    ids = torch.arange(len(logits))
    if how.top_k or how.top_p < 1:
        logits, ids = logits.topk(min(how.top_k or len(logits), len(logits)))
    cumulative = ((logits - logits.max()).double() / how.temperature).softmax(0).cumsum(0)
    # Keep the fewest tokens whose probabilities add up to top_p.
    last = min(int(torch.searchsorted(cumulative, how.top_p)), len(logits) - 1)
    draw = torch.rand((), dtype=torch.float64, generator=rng) * cumulative[last]
    return int(ids[torch.searchsorted(cumulative, draw)])
