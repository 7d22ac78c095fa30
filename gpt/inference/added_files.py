"""Read a model's added tokens and settings from the files that transformers saved."""

import re
from pathlib import Path
from typing import Any

from gpt.config import ModelConfig
from gpt.config.schema import VOCAB_SIZES
from gpt.data.tokenizer import END_OF_TEXT
from gpt.errors import UserError, first_line
from gpt.inference.added_tokens import ROLES, AddedTokens, framing, listed, spare_word
from gpt.inference.foreign import EXPORT_KEY, read_json

TEMPLATES_FOLDER = "additional_chat_templates"
ADDED_FILES = (
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    f"{TEMPLATES_FOLDER}/*.jinja",
    "generation_config.json",
)
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
TOKEN_LISTS = ("extra_special_tokens", "additional_special_tokens", "model_specific_special_tokens")
# Keys about the files themselves or where they were read from, and not about the model.
BOOKKEEPING = re.compile(
    r"_.*|.*_(file|path|dir|class|version)|auto_map|backend|is_local|local_files_only"
    r"|added_tokens_decoder"
)
DEFAULTS = {"errors": "replace", "add_prefix_space": False} | dict.fromkeys(ROLES, END_OF_TEXT)


def read_added_tokens(folder: Path, tokenizer: str, config: ModelConfig) -> AddedTokens:
    try:
        return _added_tokens(folder, tokenizer, config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The tokenizer or generation config in {folder} is not as transformers writes it "
            f"({first_line(error)}). Save it again with save_pretrained."
        ) from error


def _added_tokens(folder: Path, tokenizer: str, config: ModelConfig) -> AddedTokens:
    whole = _read(folder / "tokenizer.json")
    vocabulary = whole.get("model", {}).get("vocab") or _read(folder / "vocab.json")
    settings = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
    entries: dict[int, dict[str, Any]] = {
        n: {"content": word} for word, n in _read(folder / "added_tokens.json").items()
    }
    for word in (_word(value) for key, value in settings.items() if _is_role(key, value)):
        if word in vocabulary:
            entries.setdefault(vocabulary[word], {"content": word, "special": True})
    entries |= {int(n): entry for n, entry in settings.get("added_tokens_decoder", {}).items()}
    entries |= {entry["id"]: entry for entry in whole.get("added_tokens", [])}
    # Drop tokens beyond the model's vocabulary. An added padding token often is.
    tokens: list[dict[str, Any]] = [
        {"id": number} | {key: entry[key] for key in ("content", *FLAGS) if key in entry}
        for number, entry in sorted(entries.items())
        if number < config.vocab_size and entry["content"] != END_OF_TEXT
    ]
    ids = {token["content"]: token["id"] for token in tokens}
    unlisted = set(range(VOCAB_SIZES[tokenizer], max(ids.values(), default=0))) - set(entries)
    if any(spare_word(number) not in vocabulary for number in unlisted):
        raise UserError(f"The added tokens of {folder} have gaps. Use transformers for this model.")

    # Earlier exports had no words for their spare ids, so a token could take a suppressed one.
    exported = _read(folder / "config.json").get(EXPORT_KEY, {}).get("model", {})
    taken = {n for w, n in ids.items() if w not in vocabulary and n < exported.get("vocab_size", 0)}
    usable = {*range(VOCAB_SIZES[tokenizer]), *ids.values()} - taken
    added = {
        "tokens": tokens,
        "settings": _own_settings(settings, {END_OF_TEXT, *ids}, config) | _chat_template(folder),
        "generation": _own_generation(folder, VOCAB_SIZES[tokenizer] - 1, usable, config),
    }
    if framing(whole.get("post_processor")) != [None]:
        added["post_processor"] = whole["post_processor"]
    return {key: value for key, value in added.items() if value}


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _word(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _is_role(key: str, value: object) -> bool:
    """True for a setting such as eos_token, and false for one such as add_bos_token."""
    return key.endswith("token") and isinstance(value, str | dict)


def _own_settings(saved: dict[str, Any], words: set[str], config: ModelConfig) -> dict[str, Any]:
    """The settings that are not defaults, without special tokens that the model lacks."""
    settings = {}
    for key, value in saved.items():
        if _is_role(key, value):
            value = _word(value) if _word(value) in words else None
        elif key in TOKEN_LISTS and isinstance(value, dict):
            value = {role: _word(t) for role, t in value.items() if _word(t) in words}
        elif key in TOKEN_LISTS:
            value = [_word(token) for token in value or [] if _word(token) in words]
        if value not in (None, [], {}, DEFAULTS.get(key)) and not BOOKKEEPING.fullmatch(key):
            settings[key] = value
    if settings.get("model_max_length", 0) >= config.context_length:
        del settings["model_max_length"]
    return settings


def _chat_template(folder: Path) -> dict[str, Any]:
    """The template files, in the form that tokenizer_config.json uses for them."""
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob(f"{TEMPLATES_FOLDER}/*.jinja"))}
    texts = {name: path.read_text("utf-8") for name, path in paths.items() if path.is_file()}
    if list(texts) == ["default"]:
        return {"chat_template": texts["default"]}
    named = [{"name": name, "template": text} for name, text in texts.items()]
    return {"chat_template": named} if named else {}


def _own_generation(
    folder: Path, end_of_text: int, usable: set[int], config: ModelConfig
) -> dict[str, Any]:
    """The generation config, without the suppressed spare ids, which each export adds again."""
    saved = _read(folder / "generation_config.json")
    settings = {}
    saved["suppress_tokens"] = [n for n in saved.get("suppress_tokens") or [] if n in usable]
    for key, value in saved.items():
        if key.endswith("_token_id"):
            ids = [n for n in listed(value) if 0 <= n < config.vocab_size]
            if ids not in ([], [end_of_text]):
                settings[key] = ids if len(ids) > 1 else ids[0]
        elif value not in (None, []) and not BOOKKEEPING.fullmatch(key):
            settings[key] = value
    return settings
