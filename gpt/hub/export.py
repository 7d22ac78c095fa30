"""Write a Hugging Face model folder."""

import json
from pathlib import Path

from gpt import files
from gpt.data.tokenizer import END_OF_TEXT, byte_spellings, gpt2_file, load_tokenizer
from gpt.errors import UserError
from gpt.hub.architectures import CODE_FILE, architecture
from gpt.hub.card import CARD_FILES, write_card
from gpt.inference.foreign import EXPORT_FORMAT, EXPORT_KEY
from gpt.inference.loading import LoadedModel
from gpt.model.weights import save_tensors

EXPORT_FILES = {
    *("config.json", "generation_config.json", "model.safetensors", CODE_FILE, *CARD_FILES),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
}


def export(loaded: LoadedModel, out: Path, name: str, *, overwrite: bool = False) -> bool:
    """`name` is what the card calls the model. Returns whether loading it needs remote code."""
    out = out.resolve()
    present = {path.name for path in out.glob("*")}
    if others := sorted(present - EXPORT_FILES):
        raise UserError(f"{out} holds other files, such as {others[0]}. Give --out a new folder.")
    if present and not overwrite:
        raise UserError(f"{out} is not empty. Choose another --out, or add --overwrite.")

    config, form = loaded.model.config, architecture(loaded.model)
    note = {"format": EXPORT_FORMAT, "model": config.model_dump(), "tokenizer": loaded.tokenizer}
    with files.new_folder(out, replace=True) as folder:
        end_of_text = _write_tokenizer(folder, loaded.tokenizer, config.context_length)
        special = dict.fromkeys(["bos_token_id", "eos_token_id"], end_of_text)
        settings = form.settings | special | {"dtype": "float32", EXPORT_KEY: note}
        _write_json(folder / "config.json", settings)
        _write_json(folder / "generation_config.json", special | {"pad_token_id": end_of_text})
        save_tensors(folder / "model.safetensors", form.weights, {"format": "pt"})
        if form.code:
            (folder / CODE_FILE).write_text(form.code, "utf-8")
        write_card(folder, loaded, name, remote_code=bool(form.code))
    return bool(form.code)


def _write_tokenizer(folder: Path, name: str, context_length: int) -> int:
    """Both tokenizers are byte-level BPE; `bytes` has no merges. Returns the end-of-text id."""
    from tokenizers import ByteLevelBPETokenizer

    end_of_text = load_tokenizer(name).end_of_text
    if name == "gpt2":
        tokenizer = ByteLevelBPETokenizer(
            *(str(gpt2_file(f)) for f in ("vocab.json", "merges.txt"))
        )
    else:
        ids = {word: i for i, word in enumerate([*byte_spellings(), END_OF_TEXT])}
        tokenizer = ByteLevelBPETokenizer(ids, [])
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.save_model(str(folder))
    settings = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": context_length}
    roles = dict.fromkeys(["bos_token", "eos_token", "unk_token", "pad_token"], END_OF_TEXT)
    _write_json(folder / "tokenizer_config.json", settings | roles)
    return end_of_text


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
