"""The options of the commands that read text."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from gpt.data.prepare.documents import ReadOptions
from gpt.errors import UserError

FORMATS = ["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]


def _only_value(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    if len(set(values)) > 1:
        raise UserError(
            f"{option.opts[0]} takes one value, and was given {' and '.join(map(repr, values))}. "
            "Keep one, or run the command once for each."
        )
    return values[0] if values else None


# click would keep the last value of an option that is repeated, and drop the others.
single_option = functools.partial(click.option, multiple=True, callback=_only_value)

OPTIONS = [
    single_option(
        "--format",
        type=click.Choice(FORMATS, case_sensitive=False),
        help="Read every file in this format. By default, each file's suffix decides.",
    ),
    click.option(
        "--text-column",
        multiple=True,
        default=["text"],
        show_default=True,
        help="The column that holds the text. Repeat it to join several columns.",
    ),
    single_option("--encoding", default=["utf-8"], show_default=True, help="The files' encoding."),
    single_option("--separator", help="The line between a text file's documents, or '' for none."),
    single_option(
        "--quoting",
        type=click.Choice(["csv", "none"], case_sensitive=False),
        help="Whether a table's quotes enclose fields, or are just text.",
    ),
    single_option(
        "--escapes",
        type=click.Choice(["backslash", "none"], case_sensitive=False),
        help="Whether a table's backslashes are escapes, or are just text.",
    ),
    click.option("--skip-unreadable", is_flag=True, help="Leave out broken files, and list them."),
    single_option("--subset", help="The subset of a dataset to read."),
    single_option("--split", help="The split of a dataset to read. Default: train."),
    single_option("--revision", help="The branch, tag or commit of a Hub dataset."),
]


def read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add these options to a command, which receives them together as `reading`."""

    @functools.wraps(command)
    def bundled(**given: Any) -> None:
        values = {field.name: given.pop(field.name) for field in fields(ReadOptions)}
        reading = ReadOptions(**values)
        try:
            "a".encode(reading.encoding)
        except LookupError:
            raise UserError(f"--encoding {reading.encoding} is unknown. Try cp1252.") from None
        if reading.separator and (reading.separator.isspace() or "\\n" in reading.separator):
            raise UserError("--separator takes the text of one line, such as --- or <|endoftext|>.")
        command(reading=reading, **given)

    decorated: Callable[..., None] = bundled
    for option in reversed(OPTIONS):
        decorated = option(decorated)
    return decorated
