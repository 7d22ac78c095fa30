"""gptlab prepare and gptlab convert, the commands that make a dataset."""

from pathlib import Path
from typing import Any

import click

from gpt.cli.common import FOLDER, Number, Whole, echo_fields
from gpt.cli.reading import read_options
from gpt.data.prepare.documents import ReadOptions
from gpt.errors import UserError

TOKENIZER = click.Choice(["gpt2", "bytes"], case_sensitive=False)

out_option = click.option("--out", type=FOLDER, required=True, help="The dataset folder to make.")
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace a dataset that is already in the folder."
)


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@out_option
@click.option("--tokenizer", type=TOKENIZER, default="gpt2", show_default=True)
@click.option(
    "--vocabulary", type=FOLDER, help="A folder with GPT-2's vocab.json, for offline use."
)
@click.option(
    "--validation-fraction",
    type=Number(0, 1, max_open=True),
    help="The fraction of tokens to hold out. Default: 1%, or up to 10% of a small corpus.",
)
@click.option("--max-tokens", type=Whole(1), help="Stop at the document that reaches this many.")
@click.option("--workers", type=Whole(1, 1024), help="Tokenising threads. Default: one per core.")
@overwrite_option
@read_options
def prepare(
    sources: tuple[str, ...],
    out: Path,
    tokenizer: str,
    vocabulary: Path | None,
    validation_fraction: float | None,
    max_tokens: int | None,
    workers: int | None,
    overwrite: bool,
    reading: ReadOptions,
) -> None:
    """Turn text into token files.

    A SOURCE is a text, JSON, CSV, Parquet or Arrow file (compressed or not), an archive, a folder,
    a glob, a Hub dataset, or - for standard input. The same command continues an interrupted job.
    """
    from gpt.data.prepare.run import prepare
    from gpt.data.prepare.sources import find_sources
    from gpt.data.tokenizer import load_tokenizer

    found, skipped = find_sources(sources, reading, out)
    record = prepare(
        found,
        out,
        load_tokenizer(tokenizer, vocabulary),
        validation_fraction=validation_fraction,
        max_tokens=max_tokens,
        workers=workers,
        overwrite=overwrite,
        skipped=skipped,
    )
    fields = {
        "Documents": f"{record['documents']:,}",
        "Empty, so skipped": f"{record['empty_documents']:,}",
    }
    if skipped:
        fields["Unreadable, so skipped"] = f"{len(skipped):,} files, listed above and in the record"
    if record["documents_cut"]:
        fields["Long, so held out in part"] = f"{record['documents_cut']:,}"
    echo_fields(fields | _sizes(record, out))


@click.command()
@click.argument("stray", metavar="", nargs=-1)
@click.option(
    "--train", metavar="GLOB", multiple=True, required=True, help="Files to train on. Repeatable."
)
@click.option("--validation", metavar="GLOB", multiple=True, help="Files to hold out, if any.")
@out_option
@click.option("--tokenizer", type=TOKENIZER, help="What made the tokens. Default: gpt2.")
@click.option(
    "--trust-tokenizer", is_flag=True, help="Accept ids even if they do not decode to text."
)
@overwrite_option
def convert(
    stray: tuple[str, ...],
    train: tuple[str, ...],
    validation: tuple[str, ...],
    out: Path,
    tokenizer: str | None,
    trust_tokenizer: bool,
    overwrite: bool,
) -> None:
    """Turn the token files of nanoGPT, llm.c or build-nanogpt into a dataset."""
    from gpt.data.prepare.convert import convert

    if stray:
        raise UserError(f"{stray[0]} belongs to no option. Put each glob in quotes.")
    record = convert(
        train, validation, out, tokenizer, overwrite=overwrite, trust_tokenizer=trust_tokenizer
    )
    echo_fields(_sizes(record, out))


def _sizes(record: dict[str, Any], out: Path) -> dict[str, str]:
    held_out = record["validation_tokens"]
    return {
        "Training tokens": f"{record['train_tokens']:,}",
        "Validation tokens": f"{held_out:,}" if held_out else "0, so a run gets no test loss",
        "Folder": str(out),
    }
