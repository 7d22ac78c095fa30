"""Options and output that several commands share."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from gpt.console import printable
from gpt.errors import UserError
from gpt.files import check_name

HELP_OPTIONS = {"help_option_names": ["-h", "--help"]}


class Folder(click.Path):
    """A Path that also refuses a name that is not UTF-8."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        check_name(Path(value))
        return super().convert(value, param, ctx)


class Number(click.FloatRange):
    """A FloatRange that also refuses NaN and infinity."""

    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail("should be finite.", param, ctx)


class Whole(click.IntRange):
    """An IntRange that also reads 1e9."""

    name = "integer"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        from gpt.config.values import whole_number

        try:
            return super().convert(whole_number(value), param, ctx)
        except ValueError as error:
            self.fail(f"{value!r} {error}.", param, ctx)


FOLDER = Folder(file_okay=False, path_type=Path)

set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="Override a setting, as in --set train.tokens=1e6. Repeat it for several settings.",
)
accept_option = click.option(
    "--accept-code-change",
    is_flag=True,
    help="Resume even though the code has changed. Both versions are kept, and the report says so.",
)
trust_option = click.option(
    "--trust-code",
    is_flag=True,
    help="Run the Python code that came with someone else's model or run. Read that code first.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
dry_run_option = click.option(
    "--dry-run",
    is_flag=True,
    help="Only check the settings, and estimate the size and the time. Needs no data and no GPU.",
)
price_option = click.option(
    "--price",
    metavar="USD",
    type=Number(0, 1e6),
    help="The price of one GPU for an hour, so that --dry-run can estimate the cost.",
)


def check_price(price: float | None, dry_run: bool) -> None:
    if price is not None and not dry_run:
        raise UserError(
            "--price only estimates the cost, and does not limit it. Add --dry-run, or drop it."
        )


def echo(text: str = "") -> None:
    click.echo(printable(text))


def echo_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    for row in rows:
        echo("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths)).rstrip())


def echo_fields(fields: Mapping[str, object]) -> None:
    echo_table(list(fields.items()))
