"""gptlab bench and gpus: the commands that measure this machine"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpt import console, files
from gpt.cli.common import Number, Whole, echo, echo_table, json_option, set_option, trust_option
from gpt.cli.reading import single_option
from gpt.errors import UserError

if TYPE_CHECKING:
    from gpt.bench.compare import Bench, Row


@click.command()
@click.argument("name", metavar="CONFIG")
@set_option
@single_option(
    "--vs",
    metavar="PEER",
    help="Also time a peer to compare with: `transformers`, or the folder of a nanoGPT clone.",
)
@click.option(
    "--sweep",
    "sweeps",
    metavar="KEY[=A,B]",
    multiple=True,
    help="Time each value of a setting, as a row of the table. Repeat it to time all combinations. "
    "train.microbatch_size, train.compile and choices such as model.norm_type need only the KEY.",
)
@click.option(
    "--rounds",
    type=Whole(1),
    default=2,
    show_default=True,
    help="How often to repeat the measurement of each row, in a new process.",
)
@click.option(
    "--seconds",
    type=Number(0),
    help="How long to time each row in each round. Default: 8, or 20 with --vs.",
)
@click.option(
    "--trace",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a profiler trace of one step of the first row to this file. Perfetto opens it.",
)
@json_option
@trust_option
def bench(
    name: str,
    overrides: tuple[str, ...],
    vs: str | None,
    sweeps: tuple[str, ...],
    rounds: int,
    seconds: float | None,
    trace: Path | None,
    as_json: bool,
    trust_code: bool,
) -> None:
    """Time the training step, and measure its memory.

    CONFIG is a YAML file, or the name of a shipped config. The steps train on random tokens, so no
    dataset is needed. To time several GPUs, start the command with torchrun.
    """
    from gpt.config import load_config

    load_config(name, overrides)  # before torch, so that a typo is answered at once
    if vs is not None and vs != "transformers" and not Path(vs, "model.py").is_file():
        raise UserError(f"--vs {vs} has no model.py. Name nanoGPT's folder, or transformers.")
    if trace and not trace.parent.is_dir():
        raise UserError(f"--trace: {trace.parent} is not a folder. Make it first.")
    if trace and trace.exists() and b'"gptlab": "trace"' not in files.head(trace):
        files.refuse_foreign([trace], "give --trace another name")

    from gpt.bench.compare import run_bench

    if seconds is None:
        seconds = 20 if vs else 8
    result = run_bench(
        name,
        overrides,
        sweeps,
        peer=vs,
        rounds=rounds,
        seconds=seconds,
        trace=trace,
        trust_code=trust_code,
    )
    if not console.is_rank_zero():
        return
    if as_json:
        echo(result.model_dump_json(indent=2))
    else:
        _print(result)


@click.command()
def gpus() -> None:
    """Check that every NVIDIA GPU works, or say what is wrong.

    Each GPU runs a matmul and a Triton kernel. Then they run an NCCL all-reduce together.
    """
    from gpt.training.devices.gpu_check import check_gpus

    failures = 0
    for finding in check_gpus():
        echo(finding.line)
        failures += not finding.passed
    if failures:
        raise UserError(f"{failures} of the checks failed. The lines above say what to do.")


def _print(result: "Bench") -> None:
    rates = (f"{rate / 1e9:,.0f} GFLOP/s in {kind}" for kind, rate in result.matmul_flops.items())
    echo(f"{result.ranks} × {result.device}; a large matmul reaches {', '.join(rates)}\n")
    measured = [row for row in result.rows if not row.error]
    table = [_cells(row) for row in measured]
    columns = [title for title in table[0] if any(cells[title] for cells in table)]
    echo_table([columns, *([cells[title] for title in columns] for cells in table)])
    for row in result.rows:
        if row.error:
            echo(f"{' '.join([row.name, *row.settings])}: {row.error}")
    swept = [row for row in measured if row.name == "gptlab" and row.settings]
    if swept:
        fastest = max(swept, key=lambda row: row.tokens_per_second or 0)
        echo(f"\nFastest: {' '.join(fastest.settings)}")


def _cells(row: "Row") -> dict[str, str]:
    def shown(value: float | None, form: str) -> str:
        return form.format(value) if value else ""

    mode = "compiled" if row.compiled else "eager"
    return {
        "": " ".join([row.name, f"{row.precision}", mode, *row.settings]),
        "Tokens/s": shown(row.tokens_per_second, "{:,.0f}"),
        "Quartiles": "–".join(f"{rate:,.0f}" for rate in row.spread or ()),
        "Peak memory": console.size(row.peak_memory_bytes or 0),
        "Compiling": shown(row.compile_seconds, "{:.0f} s"),
        "MFU": shown(row.mfu, "{:.1%}"),
        "Speed vs matmul": shown(row.matmul_share, "{:.0%}"),
        "Speed vs peer": shown(row.speed_vs_peer, "{:.2f}×"),
        "95% interval": "–".join(f"{ratio:.2f}" for ratio in row.speed_vs_peer_interval or ()),
        "Memory vs peer": shown(row.memory_vs_peer, "{:.2f}×"),
    }
