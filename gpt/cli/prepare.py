"""gptlab prepare"""

from pathlib import Path

import click

from gpt.cli.common import FOLDER, Number, Whole, echo_fields
from gpt.errors import UserError


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--out", type=FOLDER, required=True, help="The dataset folder to make.")
@click.option(
    "--tokenizer",
    type=click.Choice(["gpt2", "bytes"], case_sensitive=False),
    default="gpt2",
    show_default=True,
)
@click.option(
    "--vocabulary", type=FOLDER, help="A folder with GPT-2's vocab.json, for offline use."
)
@click.option("--text-column", default="text", show_default=True, help="In any letter case.")
@click.option("--encoding", default="utf-8", show_default=True, help="Of text, JSON and CSV files.")
@click.option(
    "--validation-fraction",
    type=Number(0, 1, max_open=True),
    help="The share of tokens to hold out. Default: 1%, or up to 10% of a small corpus.",
)
@click.option("--max-tokens", type=Whole(1), help="Stop at the document that reaches this many.")
@click.option("--subset", help="Of a Hub dataset.")
@click.option("--split", default="train", show_default=True, help="Of a Hub dataset.")
@click.option("--revision", help="Of a Hub dataset.")
@click.option("--workers", type=Whole(1, 1024), help="Tokenising threads. Default: one per core.")
@click.option("--overwrite", is_flag=True, help="Replace a dataset that is already in the folder.")
def prepare(
    sources: tuple[str, ...],
    out: Path,
    tokenizer: str,
    vocabulary: Path | None,
    text_column: str,
    encoding: str,
    validation_fraction: float | None,
    max_tokens: int | None,
    subset: str | None,
    split: str,
    revision: str | None,
    workers: int | None,
    overwrite: bool,
) -> None:
    """Turn text into token files.

    A SOURCE is a text, JSON Lines, CSV or Parquet file (compressed or not), a folder, a glob or a
    Hub dataset. The same command continues an interrupted job.
    """
    from gpt.data.documents import ReadOptions
    from gpt.data.prepare import prepare
    from gpt.data.sources import HubOptions, find_sources
    from gpt.data.tokenizer import load_tokenizer

    try:
        "a".encode(encoding)
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from None

    record = prepare(
        find_sources(
            sources, out, ReadOptions(text_column, encoding), HubOptions(subset, split, revision)
        ),
        out,
        load_tokenizer(tokenizer, vocabulary),
        validation_fraction=validation_fraction,
        max_tokens=max_tokens,
        workers=workers,
        overwrite=overwrite,
    )
    fields = {
        "Documents": f"{record['documents']:,}",
        "Empty, so skipped": f"{record['empty_documents']:,}",
        "Training tokens": f"{record['train_tokens']:,}",
        "Validation tokens": f"{record['validation_tokens']:,}",
        "Folder": str(out),
    }
    if record["documents_cut"]:
        fields["Split"] = "too few documents to hold out whole ones, so the end of one was"
    echo_fields(fields)
