"""gptlab train, which is also ddp_train.py"""

import os
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpt import console
from gpt.cli.common import (
    DIVERGED_STATUS,
    FOLDER,
    Whole,
    echo,
    echo_fields,
    set_option,
    trust_option,
)
from gpt.files import check_name
from gpt.training.loop.signals import outliving_the_terminal

if TYPE_CHECKING:
    from gpt.config import Config
    from gpt.records.report import RunReport
    from gpt.records.run_folder import RunFolder


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("name", metavar="CONFIG")
@click.argument("datasets", type=FOLDER)
@set_option
@click.option("--run-dir", type=FOLDER, help="The run's folder. Default: runs/<config name>.")
@click.option(
    "--stop-after",
    metavar="STEP",
    type=Whole(0),
    help="Save at this step and stop, with the schedule unchanged. 0 saves the initial weights.",
)
@click.option("--dry-run", is_flag=True, help="Print the run's size. Needs no data and no GPU.")
@trust_option
@outliving_the_terminal()
def train(
    name: str,
    datasets: Path,
    overrides: tuple[str, ...],
    run_dir: Path | None,
    stop_after: int | None,
    dry_run: bool,
    trust_code: bool,
) -> None:
    """Train a model, or carry on training it, alone or under torchrun.

    CONFIG is a YAML file or a shipped name (see `gptlab configs`). DATASETS is the folder in which
    token files are kept.
    """
    from gpt.config.loading import build_config, read_settings
    from gpt.config.shipped import name_of

    settings = read_settings(name, overrides)
    config = build_config(settings)  # before torch, so that a typo is answered at once

    from gpt.records.run_folder import RunFolder
    from gpt.training import run
    from gpt.training.devices.world import join_world
    from gpt.training.recipe import Resolver

    if dry_run:
        _print_plan(Resolver(trust_code).resolve(settings).config)
        return

    folder = RunFolder(run_dir or Path("runs", name_of(name)))
    check_name(folder.path)
    with join_world(config.train) as world:
        report = run.train(
            settings, datasets, folder, world, stop_after=stop_after, trust_code=trust_code
        )
        if world.rank == 0:
            _print_ending(report, folder, stop_after)
    if report.status == "diverged":
        sys.exit(DIVERGED_STATUS)


def _print_plan(config: "Config") -> None:
    from gpt.model.size import count_active_parameters
    from gpt.training.devices.microbatch import even_sizes, rank_share
    from gpt.training.plan import Plan
    from gpt.training.vetting import check_parts

    for remark in check_parts(config):
        console.say(remark)
    plan, active = Plan.of(config), count_active_parameters(config.model)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    share, most = rank_share(config.train, ranks), config.train.microbatch_size
    if most == "auto":
        batch = f"{ranks} × {share} (ranks × sequences), in microbatches that suit the device"
    else:
        size = even_sizes(share, most)[-1]
        batch = f"{ranks} × {share // size} × {size} (ranks × microbatches × sequences)"
    if os.environ.get("RANK", "0") == "0":
        echo_fields(
            {
                "Parameters": f"{plan.parameters:,}",
                **({"Active parameters": f"{active:,}"} if active < plan.parameters else {}),
                "Steps": f"{plan.steps:,}",
                "Tokens": f"{plan.tokens:,} ({plan.tokens_per_step:,} per step)",
                "Warm-up": f"{plan.warmup_steps:,} steps",
                "Batch": batch,
                "Disk for the run": console.size(plan.disk_needed()),
                "Disk for the data": "at least "
                + console.size(2 * plan.tokens / config.data.max_epochs),
            }
        )


def _print_ending(report: "RunReport", folder: "RunFolder", stop_after: int | None) -> None:
    echo()
    echo_fields(report.summary())
    latest = next(iter(folder.checkpoints(before=report.diverged_at)), None)
    if report.status == "completed" and latest:
        _print_samples(latest)
    echo()
    echo_fields({"Report": folder.path / "report.md", "Checkpoint": latest or "no good one"})
    if report.status == "diverged" and report.steps < report.planned_steps:
        more = 10 * report.config.train.divergence_patience
        echo(f"\nTo carry on all the same, add --set train.divergence_patience={more}.")
    if report.status == "stopped":
        reached = stop_after is not None and report.steps >= stop_after
        echo(f"\nTo continue, run the same command{' without --stop-after' * reached} again.")


def _print_samples(checkpoint: Path) -> None:
    from gpt.data.tokenizer import load_tokenizer
    from gpt.inference.loading import load_model
    from gpt.inference.sampling import Sampling, stream_text

    try:
        loaded = load_model(checkpoint)
        tokenizer = load_tokenizer(loaded.tokenizer, download=False)
        tokens = 70 if tokenizer.name == "bytes" else 20
        lines = [
            prompt + "".join(stream_text(loaded.model, tokenizer, prompt, Sampling(tokens, 0.7)))
            for prompt in ("The", "If the", "This")
        ]
    except Exception:  # training never downloads a vocabulary, and samples are only a courtesy
        echo("\nFor samples, use `gptlab sample`.")
    else:
        echo("\nSamples\n" + textwrap.indent("\n".join(" ".join(s.split()) for s in lines), "  "))
