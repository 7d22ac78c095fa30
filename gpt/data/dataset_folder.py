"""The files of a dataset, and writing them so that they appear whole or not at all."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from gpt import files
from gpt.data.token_file import TokenFile, token_writer
from gpt.errors import UserError

TRAIN_FILE, VALIDATION_FILE = "train.safetensors", "validation.safetensors"
RECORD_FILE = "gptlab-dataset.json"
FORMAT_VERSION = 1
COUNTS = {TRAIN_FILE: "train_tokens", VALIDATION_FILE: "validation_tokens"}


@dataclass
class NewDataset:
    train: IO[bytes]
    validation: IO[bytes]
    record: dict[str, Any]
    """The counts of tokens are added at the end."""


@contextmanager
def new_dataset(out: Path, tokenizer: str, *, overwrite: bool = False) -> Iterator[NewDataset]:
    out = out.resolve()
    record: dict[str, Any] = {"format": FORMAT_VERSION, "tokenizer": tokenizer}
    with files.new_folder(out, check_replaceable(out, overwrite)) as folder:
        with (
            token_writer(folder / TRAIN_FILE) as train,
            token_writer(folder / VALIDATION_FILE) as validation,
        ):
            yield NewDataset(train, validation, record)
        record |= {key: len(TokenFile.open(folder / name)) for name, key in COUNTS.items()}
        (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")


def check_replaceable(out: Path, overwrite: bool) -> list[str]:
    """Refuse a folder that must not be overwritten, or return the names of the files to replace."""
    record = files.peek_json(out / RECORD_FILE)
    ours = [RECORD_FILE] if {"format", "tokenizer", "train_tokens"} <= record.keys() else []
    for name, key in COUNTS.items():
        with suppress(UserError):
            if ours and len(TokenFile.open(out / name)) == record.get(key):
                ours.append(name)
    files.check_only_ours(out, ours, (RECORD_FILE, *COUNTS))
    if ours and not overwrite:
        raise UserError(f"{out} already holds a dataset. Choose another --out, or add --overwrite.")
    return ours or [RECORD_FILE]
