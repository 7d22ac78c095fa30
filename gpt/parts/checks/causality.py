"""A prediction may depend on the tokens before it, in its own sequence, and on no others."""

import torch
from torch import Tensor

from gpt.errors import UserError
from gpt.model.passes import fixed_ids, measuring
from gpt.model.size import has_only_our_parts
from gpt.model.transformer import GPT
from gpt.parts.checks.probing import TRAINING_LENGTH, first_to_differ, is_close, probe_logits

REPEATED_TOKENS = (10, 32, 101)


def check_causal(model: GPT, ids: Tensor) -> None:
    """`ids` are two random sequences."""
    vocabulary = model.config.vocab_size
    others = (ids + 1 + fixed_ids(2, ids.size(1), 7, seed=1)) % vocabulary
    short = ids[:, :TRAINING_LENGTH]
    pairs = [(short, others[:, :TRAINING_LENGTH])]
    if not has_only_our_parts(model.config):
        # Tokens that are all alike crowd an expert, as text can and random ones do not.
        pairs += [(torch.full_like(short, token % vocabulary), short) for token in REPEATED_TOKENS]
    for pair in pairs:
        leak = _find_leak(model, *pair)
        if leak:
            raise UserError(leak)
    # Attention's cost grows with the square of the length, so only one sequence is tried whole.
    is_longer = ids.size(1) > TRAINING_LENGTH
    leak = _find_leak_from_later(model, ids[:1], others[:1]) if is_longer else None
    if leak:
        raise UserError(leak)


@torch.no_grad()
def leak_after_training(model: GPT, text: Tensor) -> str | None:
    """Some leaks show only on real text, or once they have been learnt.

    Rounding may tip a router in one pair of sequences, so it takes two.
    """
    with measuring(model):
        pairs = [pair for pair in text.split(2) if len(pair) == 2]
        found = [_find_leak(model, pair, pair.flip(0, 1)) for pair in pairs]
    leaks = [leak for leak in found if leak]
    return leaks[0] if len(leaks) > 1 else None


def _find_leak(model: GPT, ids: Tensor, others: Tensor) -> str | None:
    return _find_leak_from_later(model, ids, others) or _find_leak_between_rows(model, ids, others)


def _find_leak_from_later(model: GPT, ids: Tensor, others: Tensor) -> str | None:
    length, logits = ids.size(1), probe_logits(model, ids)
    # An odd cut falls inside any chunk that a part may pool over.
    for cut in sorted({1, length // 2 | 1, length - 1} - {0, length}):
        changed = torch.cat([ids[:, :cut], others[:, cut:]], 1)
        if not is_close(probe_logits(model, changed)[:, :cut], logits[:, :cut]):
            culprit = first_to_differ(model, ids, changed, (slice(None), slice(cut)))
            return (
                f"The model is not causal: through {culprit}, what it predicts depends on later "
                "tokens, so its loss would mean nothing. Let each position see only itself and "
                "those before it."
            )
    return None


def _find_leak_between_rows(model: GPT, ids: Tensor, others: Tensor) -> str | None:
    logits = probe_logits(model, ids)
    for row, changed in enumerate(
        [torch.stack([ids[0], others[1]]), torch.stack([others[0], ids[1]])]
    ):
        if not is_close(probe_logits(model, changed)[row], logits[row]):
            culprit = first_to_differ(model, ids, changed, (slice(row, row + 1),))
            return (
                f"{culprit} mixes the sequences of a batch, so the result would differ by rank and "
                "by microbatch size. Treat each on its own."
            )
    return None
