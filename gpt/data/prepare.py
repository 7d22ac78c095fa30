"""Text to token files."""

import json
import os
from pathlib import Path
from typing import Any

from gpt import files
from gpt.config.schema import VOCAB_SIZES
from gpt.data.documents import Source
from gpt.data.split import default_fraction, split_spool
from gpt.data.spool import fill_spool
from gpt.data.token_file import TokenFile, token_writer
from gpt.data.tokenizer import Tokenizer
from gpt.errors import UserError

TRAIN_FILE, VALIDATION_FILE = "train.safetensors", "validation.safetensors"
RECORD_FILE = "gptlab-dataset.json"
FORMAT_VERSION = 1


def prepare(
    sources: list[Source],
    out: Path,
    tokenizer: Tokenizer,
    *,
    validation_fraction: float | None = None,
    max_tokens: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Make the dataset folder `out`, and return the record that is written there."""
    out = out.resolve()
    _check_replaceable(out, overwrite)
    spool = out.with_name(f".{out.name}.spool")
    busy = f"Another `gptlab prepare` is writing {out}. Wait for it, or choose another --out."
    with files.lock(spool / "lock", if_taken=busy), files.writing(out):
        state = fill_spool(spool, sources, tokenizer, workers or os.cpu_count() or 1, max_tokens)
        if not state.documents:
            files.remove(spool)
            raise UserError("The sources hold no text. Check the paths and --text-column.")
        if validation_fraction is None:
            validation_fraction = default_fraction(state.tokens)

        with files.new_folder(out, replace=True) as folder:
            with (
                token_writer(folder / TRAIN_FILE) as train,
                token_writer(folder / VALIDATION_FILE) as validation,
            ):
                documents_cut = split_spool(spool, validation_fraction, train, validation)
            held_out = len(TokenFile.open(folder / VALIDATION_FILE, VOCAB_SIZES[tokenizer.name]))
            record = {
                "format": FORMAT_VERSION,
                "tokenizer": tokenizer.name,
                "train_tokens": state.tokens - held_out,
                "validation_tokens": held_out,
                "documents": state.documents,
                "empty_documents": state.empty_documents,
                "documents_cut": documents_cut,
                "validation_fraction": validation_fraction,
                "max_tokens": max_tokens,
                "sources": [source.name for source in sources],
            }
            (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
            _check_replaceable(out, overwrite)  # again, as hours may have passed
        files.remove(spool)
    return record


def _check_replaceable(out: Path, overwrite: bool) -> None:
    if out.is_file():
        raise UserError(f"{out} is a file. Give --out a folder.")
    names = {path.name for path in out.glob("*")}
    if others := sorted(names - {TRAIN_FILE, VALIDATION_FILE, RECORD_FILE}):
        raise UserError(f"{out} holds other files, such as {others[0]}. Give --out a new folder.")
    if names and not overwrite:
        raise UserError(f"{out} already holds a dataset. Choose another --out, or add --overwrite.")
