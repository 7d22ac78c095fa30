"""The options of the commands that read text."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from gpt.data.documents import ReadOptions
from gpt.errors import UserError

FORMATS = ["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]
OPTIONS = [
    click.option(
        "--format",
        type=click.Choice(FORMATS, case_sensitive=False),
        help="Of every file. Default: by its suffix.",
    ),
    click.option("--text-column", default="text", show_default=True, help="In any letter case."),
    click.option("--encoding", default="utf-8", show_default=True, help="Of every file."),
    click.option("--separator", help="The line between a text file's documents. '' is none."),
    click.option(
        "--quoting",
        type=click.Choice(["csv", "none"], case_sensitive=False),
        help="Whether a table's quotes enclose fields, or are just text.",
    ),
    click.option("--skip-unreadable", is_flag=True, help="List broken files, and go on."),
    click.option("--subset", help="Of a dataset."),
    click.option("--split", help="Of a dataset. Default: train."),
    click.option("--revision", help="Of a Hub dataset."),
]


def read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds them to a command, which gets them as `reading`."""

    @functools.wraps(command)
    def bundled(**given: Any) -> None:
        reading = ReadOptions(
            **{field.name: given.pop(field.name) for field in fields(ReadOptions)}
        )
        try:
            "a".encode(reading.encoding)
        except LookupError:
            raise UserError(f"--encoding {reading.encoding} is unknown. Try cp1252.") from None
        if reading.separator and (reading.separator.isspace() or "\\n" in reading.separator):
            raise UserError("--separator takes the text of one line, such as --- or <|endoftext|>.")
        command(reading=reading, **given)

    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(OPTIONS), bundled)
