"""What was added to a model in transformers: tokens, and settings of its tokenizer and sampling."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from gpt.config.schema import VOCAB_SIZES
from gpt.data.tokenizer import Tokenizer, Tokens

ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")

AddedTokens = dict[str, Any]
"""Those of these that differ from a plain export's: the `tokens`, as tokenizer.json lists them,
its `post_processor`, the tokenizer's `settings`, and those of `generation`."""


def spare_word(number: int) -> str:
    """What holds the place of an id that the model has a row for, and that stands for no text."""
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
    """Earlier checkpoints list them without ids, from the end of text on."""
    tokens = [dict(token) for token in added.get("tokens", [])]
    return {token.pop("id", n): token for n, token in enumerate(tokens, VOCAB_SIZES[tokenizer])}


def count_added_ids(tokenizer: str, added: AddedTokens) -> int:
    """From the tokenizer's last id to the last added token's."""
    size = VOCAB_SIZES[tokenizer]
    return max(added_by_id(tokenizer, added), default=size - 1) + 1 - size


def added_ids(tokenizer: str, added: AddedTokens) -> dict[str, int]:
    return {token["content"]: number for number, token in added_by_id(tokenizer, added).items()}


def role_id(tokenizer: str, added: AddedTokens, role: str) -> int:
    """That of the end of text, unless an added token has the role."""
    word = added.get("settings", {}).get(role)
    return added_ids(tokenizer, added).get(word, VOCAB_SIZES[tokenizer] - 1)


def end_ids(tokenizer: str, added: AddedTokens) -> list[int]:
    """Those at which generation stops."""
    own = role_id(tokenizer, added, "eos_token")
    chosen = listed(added.get("generation", {}).get("eos_token_id"))
    if chosen and (own in chosen or own == VOCAB_SIZES[tokenizer] - 1):
        return chosen
    return [own, *chosen]


def extended(tokenizer: Tokenizer, added: AddedTokens) -> Tokenizer:
    """One in which each added token's text stands for it."""
    tokenizer = replace(tokenizer, other_ends=tuple(end_ids(tokenizer.name, added)))
    ids = added_ids(tokenizer.name, added)
    if not ids:
        return tokenizer

    def pattern(token: dict[str, Any]) -> str:
        word = re.escape(token["content"])
        word = rf"(?<!\w){word}(?!\w)" if token.get("single_word") else word
        return (
            (r"\s*" if token.get("lstrip") else "")
            + f"({word})"
            + (r"\s*" if token.get("rstrip") else "")
        )

    longest_first = sorted(added["tokens"], key=lambda token: -len(token["content"]))
    find = re.compile("|".join(map(pattern, longest_first))).finditer

    def encode(text: str) -> Tokens:
        parts, position = [], 0
        for found in find(text):
            own = np.array([ids[found[found.lastindex or 0]]], np.uint16)
            parts += [tokenizer.encode(text[position : found.start()]), own]
            position = found.end()
        return np.concatenate([*parts, tokenizer.encode(text[position:])])

    words = {number: word.encode() for word, number in ids.items()}
    further = [words.get(number, b"") for number in range(len(tokenizer.symbols), max(words) + 1)]
    return replace(tokenizer, symbols=[*tokenizer.symbols, *further], encode=encode)
