"""gptlab study and report"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpt.cli.common import (
    FOLDER,
    Whole,
    accept_option,
    check_price,
    dry_run_option,
    echo,
    echo_fields,
    echo_table,
    price_option,
    set_option,
    trust_option,
)
from gpt.training.signals import outliving_the_terminal

if TYPE_CHECKING:
    from gpt.study.tables import Section

UNFINISHED_STATUS = 1


@click.command()
@click.argument("name", metavar="STUDY")
@click.argument("datasets", type=FOLDER)
@click.option("--out", type=FOLDER, help="The study's folder. Default: studies/<study name>.")
@set_option
@click.option(
    "--nproc-per-node",
    "--nproc_per_node",
    "ranks",
    type=Whole(1),
    default=1,
    help="How many processes each run uses, one for each GPU. Default: 1.",
)
@click.option(
    "--parallel",
    type=Whole(1, 1024),
    default=1,
    help="How many runs to train at once, on separate GPUs or cores. Default: 1.",
)
@dry_run_option
@price_option
@trust_option
@accept_option
@outliving_the_terminal()
def study(
    name: str,
    datasets: Path,
    out: Path | None,
    overrides: tuple[str, ...],
    ranks: int,
    parallel: int,
    dry_run: bool,
    price: float | None,
    trust_code: bool,
    accept_code_change: bool,
) -> None:
    """Find out whether a change helped.

    It trains each variant (called an arm) with several seeds, and reports which differences in
    loss are larger than the noise between seeds.

    STUDY is a YAML file, or the name of a shipped study (see `gptlab configs`). DATASETS is the
    folder that holds your datasets. Run the same command again to resume an interrupted study, or
    to train only the arms and seeds that you have added.
    """
    from gpt.config.shipped import STUDIES, name_of

    check_price(price, dry_run)
    out = out or Path("studies", name_of(name, STUDIES))

    from gpt.config.loading import override_settings
    from gpt.study import run
    from gpt.study.design import load_study
    from gpt.study.tables import verdict_sections

    design = load_study(name, out, override_settings(overrides), trust_code=trust_code)
    if dry_run:
        echo_fields(run.dry_run(design, datasets, ranks, parallel, price, accept_code_change))
        return
    result = run.run_study(design, datasets, ranks, parallel, accept_code_change)
    echo()
    _echo_sections(verdict_sections(result))
    echo(f"Report: {out / 'report.md'}")
    if not result.is_finished:
        echo("Some runs did not finish. To continue, run the same command again.")
        sys.exit(UNFINISHED_STATUS)


@click.command()
@click.argument("runs", metavar="RUN|STUDY|MODEL...", nargs=-1, required=True, type=FOLDER)
@click.option(
    "--out",
    type=FOLDER,
    default="comparison",
    help="The folder for the report and its charts. Default: comparison.",
)
@click.option(
    "--datasets",
    type=FOLDER,
    default="datasets",
    help="The folder that holds your datasets, to test a MODEL on. Default: datasets.",
)
@trust_option
def report(runs: tuple[Path, ...], out: Path, datasets: Path, trust_code: bool) -> None:
    """Compare runs, studies and models in a table and in charts.

    Give the folder of each. A run may still be training. A MODEL that is not a run is measured on
    the first run's test tokens.
    """
    from gpt.study.side_by_side import compare

    _echo_sections(compare(list(runs), out, datasets, trust_code))
    echo(f"Report: {out / 'report.md'}")


def _echo_sections(sections: "list[Section]") -> None:
    for title, table, notes in sections:
        if title:
            echo(title)
        echo_table(table)
        echo()
        if notes:
            echo("\n".join(notes) + "\n")
