"""Text to token files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
LOCK_FILE = "lock"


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
    spool = files.scratch_for_folder(out, "spool")
    busy = f"Another `gptlab prepare` is writing {out}. Wait for it, or choose another --out."
    with _holding(spool, busy), files.writing(out):
        state = fill_spool(spool, sources, tokenizer, workers or os.cpu_count() or 1, max_tokens)
        if not state.documents:
            _empty(spool)
            raise UserError("The sources hold no text. Check the paths and --text-column.")
        if validation_fraction is None:
            validation_fraction = default_fraction(state.tokens)

        old = _check_replaceable(out, overwrite)  # again, as hours may have passed
        with files.new_folder(out, old) as folder:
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
        _empty(spool)
    return record


@contextmanager
def _holding(spool: Path, busy: str) -> Iterator[None]:
    """Lock the spool, and remove it if it ends up empty. On NFS the lock has to be closed first."""
    lock = files.lock(spool / LOCK_FILE, if_taken=busy)
    try:
        yield
    finally:
        is_empty = len(list(spool.iterdir())) == 1
        lock.close()
        if is_empty:
            with suppress(OSError):  # another job may have moved in
                (spool / LOCK_FILE).unlink()
                spool.rmdir()


def _empty(spool: Path) -> None:
    # Progress goes first, so that a kill cannot leave a record of tokens that are gone.
    for path in sorted(spool.iterdir(), key=lambda path: path.suffix != ".json"):
        if path.name != LOCK_FILE:
            path.unlink()


def _check_replaceable(out: Path, overwrite: bool) -> list[str]:
    """Returns the files of an earlier dataset: its record, and the tokens that it describes."""
    record = files.peek_json(out / RECORD_FILE)
    ours = [RECORD_FILE] if {"format", "tokenizer", "train_tokens"} <= record.keys() else []
    for name, key in ((TRAIN_FILE, "train_tokens"), (VALIDATION_FILE, "validation_tokens")):
        with suppress(UserError):
            if ours and len(TokenFile.open(out / name, 2**16)) == record.get(key):
                ours.append(name)
    files.check_only_ours(out, ours, (RECORD_FILE, TRAIN_FILE, VALIDATION_FILE))
    if ours and not overwrite:
        raise UserError(f"{out} already holds a dataset. Choose another --out, or add --overwrite.")
    return ours or [RECORD_FILE]
