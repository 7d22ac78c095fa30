"""gptlab eval"""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpt.cli.common import FOLDER, Whole, echo, echo_fields, echo_table, json_option, trust_option
from gpt.cli.models import MODEL_HELP, device_option
from gpt.cli.reading import read_options, single_option
from gpt.console import is_rank_zero
from gpt.data.prepare.documents import ReadOptions
from gpt.errors import UserError

if TYPE_CHECKING:
    from gpt.training.evaluate import Evaluation


@click.command("eval", epilog=MODEL_HELP)
@click.argument("model")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@click.option(
    "--start",
    "--offset",
    type=Whole(0),
    help="The first token to measure. Under torchrun, write it as --offset.",
)
@click.option("--tokens", type=Whole(1), help="How many tokens to measure.")
@single_option(
    "--like", metavar="RUN", type=FOLDER, help="Use this run's test tokens and context length."
)
@click.option(
    "--tasks",
    metavar="A,B",
    multiple=True,
    help="Benchmarks from lm-evaluation-harness, each given by its name or its YAML file.",
)
@click.option("--shots", type=Whole(0), help="Examples before each question. Default: the task's.")
@click.option("--limit", type=Whole(1), help="Score only this many questions of each task.")
@device_option
@click.option(
    "--precision",
    type=click.Choice(["auto", "bf16", "fp16", "fp32"]),
    help="The precision in which to measure a loss. Default: the run's own, or else fp32.",
)
@json_option
@trust_option
@read_options
def evaluate(
    model: str,
    sources: tuple[str, ...],
    reading: ReadOptions,
    start: int | None,
    tokens: int | None,
    like: Path | None,
    tasks: tuple[str, ...],
    shots: int | None,
    limit: int | None,
    device: str,
    precision: str | None,
    as_json: bool,
    trust_code: bool,
) -> None:
    """Measure a model's loss, or its scores on benchmarks.

    If SOURCE is a dataset folder, the loss is measured on its test tokens. SOURCE can also be any
    text that `gptlab prepare` reads, and then all of it is measured. To measure a loss on several
    GPUs, start the command with torchrun.
    """
    listed = [name.strip() for name in ",".join(tasks).split(",")]
    names = [name for name in dict.fromkeys(listed) if name]
    if not sources and not names:
        raise UserError("There is nothing to measure. Name a dataset or a text, or add --tasks.")
    if not names and (limit or shots is not None):
        raise UserError("--limit and --shots are for --tasks. For part of a dataset, use --tokens.")
    if not sources and (start is not None or tokens or like or precision):
        raise UserError("--start, --tokens, --like and --precision are for a loss. Name a dataset.")
    if names and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("--tasks runs in one process. Start it without torchrun.")

    from gpt.inference.loading import load_model
    from gpt.inference.measurements import remember_scores
    from gpt.records.scores import score_rows
    from gpt.training.evaluate import evaluate_model

    loaded = load_model(model, trust_code=trust_code)
    step = loaded.run.step if loaded.run else None
    found: dict[str, Any] = {"step": step, "planned_steps": loaded.planned_steps}
    step_field = {} if step is None else {"Step": f"{step:,} of {loaded.planned_steps:,}"}
    if sources:
        how: Any = {"start": start, "tokens": tokens, "device": device, "precision": precision}
        result = evaluate_model(loaded, sources, reading, like=like, **how)
        if not is_rank_zero():
            return
        found |= json.loads(result.model_dump_json())
        if not as_json:
            echo_fields(_loss_fields(result) | step_field)
    if names:
        from gpt.hub.harness import score

        loaded.model.cpu()
        scores = score(loaded, names, shots=shots, limit=limit, device=device)
        remember_scores(loaded, scores)
        found["benchmarks"] = [json.loads(one.model_dump_json()) for one in scores]
        if not as_json:
            echo_table(score_rows(scores))
            if step_field and not sources:
                echo_fields(step_field)
    if as_json:
        echo(json.dumps(found, indent=2))


def _loss_fields(result: "Evaluation") -> dict[str, str]:
    error = f" ± {result.standard_error:.6f} (standard error)" if result.standard_error else ""
    return {
        "Loss": f"{result.test_loss:.6f}{error}",
        "Perplexity": f"{result.perplexity:,.3f}",
        "Bits per byte": f"{result.bits_per_byte:.4f}" if result.bits_per_byte else "unknown",
        "Tokens": f"{result.test_tokens:,}, starting at token {result.start:,}, in windows of "
        f"{result.context_length:,}",
    }
