"""gptlab train, which is also ddp_train.py"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpt.cli.common import (
    FOLDER,
    HELP_OPTIONS,
    Whole,
    accept_option,
    check_price,
    dry_run_option,
    echo,
    echo_fields,
    price_option,
    set_option,
    trust_option,
)
from gpt.console import is_rank_zero
from gpt.files import check_name
from gpt.training.signals import outliving_the_terminal

if TYPE_CHECKING:
    from gpt.records.report import RunReport
    from gpt.records.run_folder import RunFolder

DIVERGED_STATUS = 3


@click.command(context_settings=HELP_OPTIONS)
@click.argument("name", metavar="CONFIG")
@click.argument("datasets", type=FOLDER)
@set_option
@click.option("--run-dir", type=FOLDER, help="The run's folder. Default: runs/<config name>.")
@click.option(
    "--stop-after",
    metavar="STEP",
    type=Whole(0),
    help="Save and stop after this step. The learning rate schedule stays that of the whole run, "
    "so you can resume it later. 0 saves the initial weights.",
)
@dry_run_option
@price_option
@trust_option
@accept_option
@outliving_the_terminal()
def train(
    name: str,
    datasets: Path,
    overrides: tuple[str, ...],
    run_dir: Path | None,
    stop_after: int | None,
    dry_run: bool,
    price: float | None,
    trust_code: bool,
    accept_code_change: bool,
) -> None:
    """Train a model, or resume its training.

    CONFIG is a YAML file, or the name of a shipped config (see `gptlab configs`). DATASETS is the
    folder that holds your datasets, and that new ones are downloaded to. Run the same command
    again to resume an interrupted run. To train on several GPUs, start the command with torchrun.
    """
    from gpt.config.loading import build_config, read_settings
    from gpt.config.shipped import name_of

    check_price(price, dry_run)
    settings = read_settings(name, overrides)
    config = build_config(settings)  # before torch, so that a typo is answered at once

    from gpt.records.run_folder import RunFolder
    from gpt.training import run
    from gpt.training.devices.world import join_world
    from gpt.training.dry_run import describe_run

    folder = RunFolder(run_dir or Path("runs", name_of(name)))
    check_name(folder.path)
    if dry_run:
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        fields = describe_run(
            settings, datasets, folder, ranks, price, trust_code, accept_code_change
        )
        if is_rank_zero():
            echo_fields(fields)
        return

    with join_world(config.train) as world:
        report = run.train(
            settings,
            datasets,
            folder,
            world,
            stop_after=stop_after,
            trust_code=trust_code,
            accept_code_change=accept_code_change,
        )
        if world.rank == 0:
            _print_ending(report, folder, stop_after)
    if report.status == "diverged":
        sys.exit(DIVERGED_STATUS)


def _print_ending(report: "RunReport", folder: "RunFolder", stop_after: int | None) -> None:
    echo()
    echo_fields(report.summary())
    latest = next(iter(folder.checkpoints(before=report.diverged_at)), None)
    if report.status == "completed" and latest:
        _print_samples(latest)
    echo()
    echo_fields({"Report": folder.page_file, "Checkpoint": latest or "no good one"})
    if report.status == "diverged" and report.steps < report.planned_steps:
        patience = 10 * report.config.train.divergence_patience
        echo(f"\nTo keep training anyway, add --set train.divergence_patience={patience}.")
    if report.status == "stopped" and stop_after is not None and report.steps >= stop_after:
        echo("\nTo continue, run the same command again, but without --stop-after.")
    elif report.status == "stopped":
        echo("\nTo continue, run the same command again.")


def _print_samples(checkpoint: Path) -> None:
    from gpt.data.tokenizer import load_tokenizer
    from gpt.inference.loading import load_model
    from gpt.inference.sampling import Sampling, stream_text

    try:
        loaded = load_model(checkpoint)
        tokenizer = load_tokenizer(loaded.tokenizer, download=False)
        sampling = Sampling(max_tokens=70 if tokenizer.name == "bytes" else 20, temperature=0.7)
        samples = [
            prompt + "".join(stream_text(loaded.model, tokenizer, prompt, sampling))
            for prompt in ("The", "If the", "This")
        ]
    except Exception:  # such as a missing vocabulary; a finished run must not fail over samples
        echo("\nFor samples, use `gptlab sample`.")
        return
    echo("\nSamples")
    for sample in samples:
        echo("  " + " ".join(sample.split()))
