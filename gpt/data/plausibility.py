"""Check that ids which another program wrote come from the tokenizer that the user names."""

from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np

from gpt.config.schema import VOCAB_SIZES
from gpt.data.tokenizer import Tokenizer, Tokens, load_tokenizer
from gpt.errors import UserError

BLOCKS = 16
BLOCK_TOKENS = 1024
# Made-up data has only a few ids, uses them about equally often, or draws each one on its own.
MIN_DISTINCT_IDS = 20
MIN_UNEVENNESS = 0.25  # in nats below the entropy of equally frequent ids
MAX_PAIRS_OVER_SHUFFLED = 0.97  # text repeats its pairs of ids more than chance would
MAX_UNPRINTABLE_FRACTION = 0.05
MIN_REPRODUCED_FRACTION = 0.96  # GPT-2's own ids reach 0.99, and other vocabularies about 0.9
COMMON_GPT2_WORDS = {" the": 262, " to": 284, " of": 286, " and": 290}
HIGH_GPT2_ID = 45_000


def check_plausible(path: Path, ids: Tokens, tokenizer: str, added_tokens: int = 0) -> None:
    """Check blocks from all over the file. `added_tokens` ids may follow the tokenizer's own."""
    starts = np.unique(np.linspace(0, max(0, len(ids) - BLOCK_TOKENS), BLOCKS, dtype=np.int64))
    blocks = [ids[start : start + BLOCK_TOKENS] for start in starts]
    sample = np.concatenate(blocks)
    if sample.max(initial=0) >= VOCAB_SIZES[tokenizer] + added_tokens:
        raise UserError(
            f"{path} holds token id {sample.max():,}, which the {tokenizer} tokenizer lacks. If "
            "the ids are GPT-2's, set data.tokenizer to gpt2. gptlab cannot use a tokenizer of "
            "your own, so otherwise tokenise the text with `gptlab prepare`."
        )
    if sum(map(_is_like_text, blocks)) <= len(blocks) / 2:
        return
    is_plausible = _are_bytes if tokenizer == "bytes" else _are_gpt2s
    if not is_plausible(sample):
        raise UserError(
            f"The ids in {path} do not read as text in the {tokenizer} tokenizer, so another one "
            "seems to have made them. Bits per byte, samples and exports would be wrong. Name the "
            "right tokenizer, gpt2 or bytes, or tokenise the text with `gptlab prepare`. If they "
            "are right as they are, make the dataset with `gptlab convert --trust-tokenizer`."
        )


def _is_like_text(ids: Tokens) -> bool:
    frequencies = np.unique_counts(ids).counts / len(ids)
    if len(frequencies) < MIN_DISTINCT_IDS:
        return False
    entropy = -(frequencies * np.log(frequencies)).sum()
    is_uneven = np.log(len(frequencies)) - entropy > MIN_UNEVENNESS
    shuffled = np.random.default_rng(0).permutation(ids)
    pairs = set(pairwise(ids.tolist()))
    pairs_by_chance = set(pairwise(shuffled.tolist()))
    return bool(is_uneven and len(pairs) < MAX_PAIRS_OVER_SHUFFLED * len(pairs_by_chance))


def _are_bytes(ids: Tokens) -> bool:
    """Whether they are UTF-8 with few control characters."""
    text = load_tokenizer("bytes").to_bytes(ids).decode(errors="replace")
    # ByT5 adds 3 to each byte. Its ids are mostly printable too, but each space reads as "#".
    if " " not in text and "\n" not in text and text.count("#") > 0.02 * len(text):
        return False
    unprintable = sum(c == "\ufffd" or (c < " " and c not in "\t\n\r") for c in text)
    return unprintable <= MAX_UNPRINTABLE_FRACTION * len(text)


def _are_gpt2s(ids: Tokens) -> bool:
    """English is recognised by its common words, which saves downloading GPT-2's vocabulary."""
    has_high_ids = bool(ids.max() > HIGH_GPT2_ID)
    if has_high_ids and all(np.mean(ids == word) > 0.005 for word in COMMON_GPT2_WORDS.values()):
        return True
    try:
        tokenizer = load_tokenizer("gpt2")
    except UserError:
        return has_high_ids
    return _reproduced_fraction(ids, tokenizer) >= MIN_REPRODUCED_FRACTION


def _reproduced_fraction(ids: Tokens, tokenizer: Tokenizer) -> float:
    """The fraction of pairs of neighbouring ids that come back when their text is tokenised again.

    Pairs with white space do not count, as its tokens depend on where a text was cut into lines.
    """
    symbols = [tokenizer.to_bytes([number]) or b"\n" for number in ids]
    again = tokenizer.encode(b"".join(symbols).decode(errors="replace"))
    pairs = Counter(
        pair
        for pair, texts in zip(pairwise(ids.tolist()), pairwise(symbols))
        if not any(map(bytes.isspace, texts))
    )
    lost = pairs - Counter(pairwise(again.tolist()))
    return 1 - lost.total() / max(1, pairs.total())
