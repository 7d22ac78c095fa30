"""What was added to a model in transformers: tokens, and settings of its tokenizer and sampling."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from gpt.config.schema import VOCAB_SIZES
from gpt.data.tokenizer import Tokenizer, Tokens

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")

AddedTokens = dict[str, Any]
"""What differs from a plain export. The keys are `tokens` and `post_processor` (as in
tokenizer.json), `settings` (tokenizer_config.json) and `generation` (generation_config.json)."""


def spare_word(number: int) -> str:
    """The placeholder for an id that is in the model's vocabulary but not in the tokenizer's."""
    return f"<|spare_{number}|>"


def listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def framing(post_processor: dict[str, Any] | None) -> list[str | None]:
    """The words that transformers puts around a text, with None for the text."""
    pieces: list[str | None] = [None]
    for step in (post_processor or {}).get("processors", [post_processor or {}]):
        if "single" in step:
            pieces = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
    return pieces


def added_by_id(tokenizer: str, added: AddedTokens) -> dict[int, dict[str, Any]]:
    """Older checkpoints stored no ids. There, the added tokens follow the end-of-text token."""
    tokens = [dict(token) for token in added.get("tokens", [])]
    return {token.pop("id", n): token for n, token in enumerate(tokens, VOCAB_SIZES[tokenizer])}


def count_added_ids(tokenizer: str, added: AddedTokens) -> int:
    """How many ids the added tokens need beyond the tokenizer's own, counting any gaps."""
    size = VOCAB_SIZES[tokenizer]
    return max(added_by_id(tokenizer, added), default=size - 1) + 1 - size


def added_ids(tokenizer: str, added: AddedTokens) -> dict[str, int]:
    return {token["content"]: number for number, token in added_by_id(tokenizer, added).items()}


def role_id(tokenizer: str, added: AddedTokens, role: str) -> int:
    """The id for a role such as `pad_token`: an added token's, or else the end of text."""
    word = added.get("settings", {}).get(role)
    return added_ids(tokenizer, added).get(word, VOCAB_SIZES[tokenizer] - 1)


def end_ids(tokenizer: str, added: AddedTokens) -> list[int]:
    """The ids at which generation stops."""
    own = role_id(tokenizer, added, "eos_token")
    chosen = listed(added.get("generation", {}).get("eos_token_id"))
    if chosen and (own in chosen or own == VOCAB_SIZES[tokenizer] - 1):
        return chosen
    return [own, *chosen]


def extended(tokenizer: Tokenizer, added: AddedTokens) -> Tokenizer:
    """The tokenizer with the added tokens."""
    tokenizer = replace(tokenizer, other_ends=tuple(end_ids(tokenizer.name, added)))
    ids = added_ids(tokenizer.name, added)
    if not ids:
        return tokenizer

    def pattern(token: dict[str, Any]) -> str:
        word = re.escape(token["content"])
        if token.get("single_word"):
            word = rf"(?<!\w){word}(?!\w)"
        before = r"\s*" if token.get("lstrip") else ""
        after = r"\s*" if token.get("rstrip") else ""
        return f"{before}({word}){after}"

    longest_first = sorted(added["tokens"], key=lambda token: -len(token["content"]))
    find = re.compile("|".join(map(pattern, longest_first))).finditer

    def encode(text: str) -> Tokens:
        parts = []
        position = 0
        for found in find(text):
            own = np.array([ids[found[found.lastindex or 0]]], np.uint16)
            parts += [tokenizer.encode(text[position : found.start()]), own]
            position = found.end()
        return np.concatenate([*parts, tokenizer.encode(text[position:])])

    words = {number: word.encode() for word, number in ids.items()}
    further = [words.get(number, b"") for number in range(len(tokenizer.symbols), max(words) + 1)]
    return replace(tokenizer, symbols=[*tokenizer.symbols, *further], encode=encode)
