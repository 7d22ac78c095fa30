"""Time several configs, and the peer, in turns, so that a machine's drift falls on all alike."""

import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from gpt.bench.timing import Timing, matmul_rate, time_steps
from gpt.config import Config, ModelConfig, load_config
from gpt.console import say
from gpt.errors import RankLostError, UserError
from gpt.model.build import CHOICES, check_choices, flops_per_token
from gpt.model.layouts import SHAPE_KEYS
from gpt.training.plan import share_batch
from gpt.training.step import OutOfMemoryError

T = TypeVar("T")


class Row(BaseModel):
    name: str
    settings: list[str]
    error: str | None = None
    compiled: bool | None = None
    precision: str | None = None
    tokens_per_second: float | None = None
    """The median over steps."""
    spread: tuple[float, float] | None = None
    """Its quartiles."""
    peak_memory_bytes: int | None = None
    compile_seconds: float | None = None
    mfu: float | None = None
    matmul_share: float | None = None
    speed_vs_peer: float | None = None
    memory_vs_peer: float | None = None


class Bench(BaseModel):
    device: str
    ranks: int
    rows: list[Row]
    matmul_flops: dict[str, float]
    """By precision."""


@dataclass
class Case:
    config: Config
    settings: list[str]
    is_peer: bool = False
    peers: list["Case"] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    error: str | None = None

    @property
    def name(self) -> str:
        return "transformers" if self.is_peer else "gptlab"


def run_bench(
    name: str,
    overrides: Sequence[str],
    sweeps: Sequence[str],
    *,
    with_peer: bool,
    rounds: int,
    seconds: float,
    trace: Path | None,
) -> Bench:
    """Under torchrun every rank does this, and the processes that they start form the world."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    base = load_config(name, overrides)
    grid = itertools.product(*(_sweep(sweep, base, ranks) for sweep in sweeps))
    ours = [Case(load_config(name, [*overrides, *cell]), list(cell)) for cell in grid]
    peers: dict[Config, Case] = {}
    for case in ours:
        check_choices(case.config.model, name)
        share_batch(case.config.train, ranks)
        for config in _peer_configs(case.config) if with_peer else ():
            case.peers.append(peers.setdefault(config, Case(config, case.settings, is_peer=True)))

    cases = [*ours, *peers.values()]
    rates: dict[str, float] = {}
    for turn in range(rounds):
        for case in (case for case in cases if not case.error):
            _take_turn(case, turn, seconds, trace if turn == 0 and case is cases[0] else None)
        if not (timed := [case for case in ours if not case.error]):
            raise UserError(ours[0].error)
        for precision, config in {c.timings[0].device.precision: c.config for c in timed}.items():
            rate = _apart(matmul_rate, config, int(os.environ.get("LOCAL_RANK", 0)), seconds / 2)
            rates[precision] = max(rate, rates.get(precision, 0))

    rows = [_row(case, ranks, rates) for case in cases]
    return Bench(device=timed[0].timings[0].device.name, ranks=ranks, rows=rows, matmul_flops=rates)


def _sweep(sweep: str, config: Config, ranks: int) -> list[str]:
    """KEY=A,B as overrides. A key alone stands for all its values, where they are few."""
    key, _, listed = (part.strip() for part in sweep.partition("="))
    share = config.train.batch_size // ranks
    known: dict[str, Any] = {f"model.{name}": registry for name, registry in CHOICES.items()}
    known |= dict.fromkeys(["train.compile", "train.deterministic"], ("false", "true"))
    known["train.microbatch_size"] = [size for size in range(1, share + 1) if share % size == 0]
    if not listed and key not in known:
        raise UserError(f"--sweep {key} needs its values, as in --sweep train.loss_chunk=0,2048.")
    return [f"{key}={value}" for value in (listed.split(",") if listed else known[key])]


def _peer_configs(config: Config) -> list[Config]:
    """Eager and compiled, with the same shape, batch and precision, and free to be unrepeatable."""
    shape = ModelConfig(**config.model.model_dump(include={*SHAPE_KEYS, "drop_rate"}))
    free = {"deterministic": False, "loss_chunk": None}
    return [
        config.updated(model=shape.model_dump(), train=free | {"compile": compiled})
        for compiled in (False, True)
    ]


def _take_turn(case: Case, turn: int, seconds: float, trace: Path | None) -> None:
    if os.environ.get("RANK", "0") == "0":
        say(" ".join([f"Round {turn + 1}: timing {case.name}", *case.settings]))
    try:
        case.timings.append(_apart(time_steps, case.config, case.is_peer, seconds, trace))
    except BrokenExecutor:
        case.error = "The process was killed, most likely for memory. Lower train.microbatch_size."
    except UserError as error:
        if not case.is_peer and not isinstance(error, OutOfMemoryError | RankLostError):
            raise
        case.error = str(error)


def _apart(function: Callable[..., T], *args: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def _row(case: Case, ranks: int, matmul_rates: dict[str, float]) -> Row:
    row = Row(name=case.name, settings=case.settings, error=case.error)
    if case.error:
        return row
    first, model = case.timings[0], case.config.model
    tokens = case.config.train.batch_size * model.context_length
    rates = [tokens / seconds for timing in case.timings for seconds in timing.step_seconds]
    low, rate, high = statistics.quantiles(rates, method="inclusive")
    flops = rate * flops_per_token(model) / ranks

    row.compiled, row.precision = first.device.compiled, first.device.precision
    row.tokens_per_second, row.spread = rate, (low, high)
    # The lowest, because only the first round's peak can include the compiler's own memory.
    row.peak_memory_bytes = memory = min(timing.peak_bytes for timing in case.timings)
    row.compile_seconds = row.compiled * max(0.0, first.first_step_seconds - tokens / rate)
    row.mfu = first.device.mfu(flops)
    row.matmul_share = (
        flops / matmul_rates[row.precision] if row.precision in matmul_rates else None
    )

    peers = [_row(peer, ranks, matmul_rates) for peer in case.peers]
    best = max(peers, key=lambda peer: peer.tokens_per_second or 0, default=None)
    if best and best.tokens_per_second and best.peak_memory_bytes:
        row.speed_vs_peer = rate / best.tokens_per_second
        row.memory_vs_peer = memory / best.peak_memory_bytes
    return row
