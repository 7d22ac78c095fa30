"""`gptlab prepare`: tokenise the sources into a spool, then split it into two token files."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpt import files
from gpt.data.dataset_folder import check_replaceable, new_dataset
from gpt.data.prepare.documents import Source
from gpt.data.prepare.split import default_fraction, split_spool
from gpt.data.prepare.spool import fill_spool
from gpt.data.token_file import TokenFile, token_writer
from gpt.data.tokenizer import Tokenizer
from gpt.errors import UserError

LOCK_FILE = "lock"
NO_TEXT = "The sources hold no text. Check the paths and --text-column."


def prepare(
    sources: list[Source],
    out: Path,
    tokenizer: Tokenizer,
    *,
    validation_fraction: float | None = None,
    max_tokens: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    skipped: Sequence[str] = (),
) -> dict[str, Any]:
    """Make the dataset folder `out`, and return the record that is written there."""
    out = out.resolve()
    check_replaceable(out, overwrite)
    spool = files.scratch_for_folder(out, "spool")
    busy = f"Another `gptlab prepare` is writing {out}. Wait for it, or choose another --out."
    with _locked(spool, busy), files.writing(out):
        state = fill_spool(spool, sources, tokenizer, workers or os.cpu_count() or 1, max_tokens)
        if not state.documents:
            _empty(spool)
            raise UserError(NO_TEXT)
        if validation_fraction is None:
            validation_fraction = default_fraction(state.tokens)

        with new_dataset(out, tokenizer.name, overwrite=overwrite) as dataset:
            cut = split_spool(
                spool, tokenizer, validation_fraction, dataset.train, dataset.validation
            )
            dataset.record |= {
                "documents": state.documents,
                "empty_documents": state.empty_documents,
                "documents_cut": cut,
                "validation_fraction": validation_fraction,
                "max_tokens": max_tokens,
                "sources": [source.name for source in sources],
                "skipped": list(skipped),
            }
        _empty(spool)
    return dataset.record


@contextmanager
def tokenised(sources: list[Source], tokenizer: Tokenizer) -> Iterator[TokenFile]:
    """All of the text in a temporary file, after an end of text from which to predict its start."""
    with tempfile.TemporaryDirectory() as temporary, files.writing(Path(temporary)):
        spool = Path(temporary)
        if not fill_spool(spool, sources, tokenizer, os.cpu_count() or 1, None).documents:
            raise UserError(NO_TEXT)
        path = spool / "all"
        with token_writer(path) as file, (spool / "tokens").open("rb") as tokens:
            file.write(tokenizer.end_of_text.to_bytes(2, "little"))
            shutil.copyfileobj(tokens, file)
        yield TokenFile.open(path, len(tokenizer.symbols))


@contextmanager
def _locked(spool: Path, busy: str) -> Iterator[None]:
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
    # progress.json is deleted first, so that a kill cannot leave a record of tokens that are gone.
    for path in sorted(spool.iterdir(), key=lambda path: path.suffix != ".json"):
        if path.name != LOCK_FILE:
            path.unlink()
