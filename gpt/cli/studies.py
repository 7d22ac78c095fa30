"""gptlab study and report"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpt import console
from gpt.cli.common import FOLDER, Whole, echo, echo_fields, echo_table, set_option, trust_option
from gpt.training.loop.signals import outliving_the_terminal

if TYPE_CHECKING:
    from gpt.study.design import Study

UNFINISHED_STATUS = 1


@click.command()
@click.argument("name", metavar="STUDY")
@click.argument("datasets", type=FOLDER)
@click.option("--out", type=FOLDER, help="The study's folder. Default: studies/<study name>.")
@set_option
@click.option(
    "--nproc-per-node", "--nproc_per_node", "ranks", type=Whole(1), default=1, help="Ranks per run."
)
@click.option(
    "--parallel", type=Whole(1, 1024), default=1, help="Runs at once, on separate GPUs or cores."
)
@click.option("--dry-run", is_flag=True, help="Print the study's size. Needs no data and no GPU.")
@trust_option
@outliving_the_terminal()
def study(
    name: str,
    datasets: Path,
    out: Path | None,
    overrides: tuple[str, ...],
    ranks: int,
    parallel: int,
    dry_run: bool,
    trust_code: bool,
) -> None:
    """Train arms times seeds, and tell effects from noise.

    STUDY is a YAML file or a shipped name (see `gptlab configs`). The same command continues an
    interrupted study, and runs only what is new.
    """
    from gpt.config.shipped import STUDIES, name_of

    out = out or Path("studies", name_of(name, STUDIES))

    from gpt.config.loading import override_settings
    from gpt.study.design import load_study
    from gpt.study.run import run_study
    from gpt.study.write_up import notes, verdict_table

    design = load_study(name, out, override_settings(overrides), trust_code=trust_code)
    if dry_run:
        _print_plan(design, ranks)
        return
    result = run_study(design, datasets, ranks, parallel)
    echo()
    echo_table(verdict_table(result))
    echo("\n".join(["", *notes(result), f"Report: {out / 'report.md'}"]))
    if not result.is_finished:
        echo("Some runs did not finish. To continue, run the same command again.")
        sys.exit(UNFINISHED_STATUS)


def _print_plan(study: "Study", ranks: int) -> None:
    from gpt.training.devices.microbatch import rank_share
    from gpt.training.plan import Plan

    plans = [Plan.of(trial.config) for trial in study.planned()]
    for plan in plans:
        rank_share(plan.train, ranks)
    echo_fields(
        {
            "Arms": ", ".join(study.arms),
            "Runs": f"{len(plans):,}",
            "Tokens": f"{sum(plan.tokens for plan in plans):,}",
            "Disk": "at most " + console.size(sum(plan.disk_needed() for plan in plans)),
        }
    )


@click.command()
@click.argument("runs", metavar="RUN_DIR...", nargs=-1, required=True, type=FOLDER)
@click.option(
    "--out", type=FOLDER, default="comparison", show_default=True, help="For the report and charts."
)
def report(runs: tuple[Path, ...], out: Path) -> None:
    """Put runs side by side, in a table and in charts."""
    from gpt.records.comparison import compare_runs

    table, remark = compare_runs(list(runs), out)
    echo_table(table)
    echo(f"\n{remark}\nReport: {out / 'report.md'}")
