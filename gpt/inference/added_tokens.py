"""Tokens that were added to a model's tokenizer in transformers."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpt import files
from gpt.config.schema import VOCAB_SIZES
from gpt.data.tokenizer import Tokenizer, Tokens
from gpt.errors import UserError

ADDED_FILES = ("added_tokens.json", "tokenizer_config.json", "chat_template.jinja")
ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

AddedTokens = dict[str, Any]
"""Empty, or the `tokens` as tokenizer.json lists them, and the tokenizer's `settings`."""


def read_added_tokens(folder: Path, tokenizer: str, vocab_size: int) -> AddedTokens:
    plain, settings = (files.peek_json(folder / name) for name in ADDED_FILES[:2])
    listed = files.peek_json(folder / "tokenizer.json").get("added_tokens", [])
    entries = {number: {"content": word} for word, number in plain.items()}
    entries |= {int(n): entry for n, entry in settings.get("added_tokens_decoder", {}).items()}
    entries |= {entry["id"]: entry for entry in listed}
    first = VOCAB_SIZES[tokenizer]
    # One without a row in the model, as a token for padding often is, cannot be used.
    numbers = sorted(number for number in entries if first <= number < vocab_size)
    if not numbers:
        return {}
    if numbers != list(range(first, first + len(numbers))):
        raise UserError(f"The added tokens of {folder} have gaps. Use transformers for this model.")
    tokens = [{k: v for k, v in entries[n].items() if k in ("content", *FLAGS)} for n in numbers]
    words = {token["content"] for token in tokens}
    roles = {role: settings.get(role) for role in ROLES}
    roles = {role: w.get("content") if isinstance(w, dict) else w for role, w in roles.items()}
    kept = {role: word for role, word in roles.items() if word in words}
    template = files.head(folder / ADDED_FILES[2]).decode() or settings.get("chat_template")
    return {"tokens": tokens, "settings": kept | ({"chat_template": template} if template else {})}


def added_ids(tokenizer: str, added: AddedTokens) -> dict[str, int]:
    tokens = added.get("tokens", [])
    return {token["content"]: number for number, token in enumerate(tokens, VOCAB_SIZES[tokenizer])}


def role_id(tokenizer: str, added: AddedTokens, role: str) -> int:
    """That of the end of text, unless an added token has the role."""
    word = added.get("settings", {}).get(role)
    return added_ids(tokenizer, added).get(word, VOCAB_SIZES[tokenizer] - 1)


def extended(tokenizer: Tokenizer, added: AddedTokens) -> Tokenizer:
    """One in which each added token's text stands for it."""
    if not (ids := added_ids(tokenizer.name, added)):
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

    symbols = [*tokenizer.symbols, *(word.encode() for word in ids)]
    last = role_id(tokenizer.name, added, "eos_token")
    return replace(tokenizer, symbols=symbols, encode=encode, other_ends=(last,))
