"""Which rows a benchmark has, and what their timings come to."""

import itertools
import math
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from scipy import stats

from gpt.bench.timing import matmul_rate
from gpt.bench.turns import Case, heats, run_heat
from gpt.config import Config, ModelConfig
from gpt.config.choice import PART_KEYS
from gpt.config.loading import override_settings, read_settings
from gpt.errors import UserError
from gpt.model.layouts import SHAPE_KEYS
from gpt.model.size import flops_per_token
from gpt.parts.binding import available
from gpt.parts.importer import run_code
from gpt.training.devices.cpu import has_bf16
from gpt.training.devices.device import choose_device
from gpt.training.devices.microbatch import even_sizes, rows_per_rank
from gpt.training.part_checks import check_parts
from gpt.training.rates import remember_rate
from gpt.training.spec import Loader, RunSpec, resolve


class Row(BaseModel):
    name: str
    settings: list[str]
    error: str | None = None
    compiled: bool | None = None
    precision: str | None = None
    microbatch_size: int | None = None
    tokens_per_second: float | None = None
    """The median over turns."""
    spread: tuple[float, float] | None = None
    """Its quartiles."""
    peak_memory_bytes: int | None = None
    compile_seconds: float | None = None
    mfu: float | None = None
    matmul_share: float | None = None
    speed_vs_peer: float | None = None
    speed_vs_peer_interval: tuple[float, float] | None = None
    memory_vs_peer: float | None = None


class Bench(BaseModel):
    device: str
    ranks: int
    lead: float | None
    """The rate of our fastest row over that of its best peer."""
    lead_interval: tuple[float, float] | None
    rows: list[Row]
    matmul_flops: dict[str, float]
    """By precision."""


def run_bench(
    name: str,
    overrides: Sequence[str],
    sweeps: Sequence[str],
    *,
    peer: str | None,
    rounds: int,
    seconds: float,
    trace: Path | None,
    trust_code: bool = False,
) -> Bench:
    """Under torchrun every rank does this, and the processes that they start form the world."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    loader = Loader(trust_code)
    base = resolve(read_settings(name, overrides), loader)
    ours: list[Case] = []
    peers: dict[Config, Case] = {}
    for cell in itertools.product(*(_sweep(sweep, base, ranks) for sweep in sweeps)):
        settings = [
            *read_settings(name, overrides),
            *override_settings(map(_by_name, cell), "--sweep"),
        ]
        recipe = resolve(settings, loader)
        rows_per_rank(recipe.config.train, ranks)
        check_parts(recipe)
        ours.append(case := Case(recipe.config, list(cell), recipe.code))
        for config in _peer_configs(case.config) if peer else ():
            case.peers.append(peers.setdefault(config, Case(config, case.settings, peer=peer)))

    rates: dict[str, float] = {}
    numbers = itertools.count()
    for _ in range(rounds):
        for cases, number in zip(heats(ours), numbers):
            run_heat(cases, number, seconds, trace if number == 0 else None)
        if not (timed := [case for case in ours if not case.error]):
            raise UserError(ours[0].error)
        for precision, config in {c.starts[0].device.precision: c.config for c in timed}.items():
            config = config.updated(train={"precision": precision})
            rate = matmul_rate(config, int(os.environ.get("LOCAL_RANK", 0)), seconds / 4)
            rates[precision] = max(rate, rates.get(precision, 0))

    rows = [_row(case, ranks, rates) for case in [*ours, *peers.values()]]
    for case, row in zip(ours, rows):
        if row.tokens_per_second:
            remember_rate(case.config, case.starts[0].device.name, ranks, [row.tokens_per_second])
    fastest = max(rows[: len(ours)], key=lambda row: row.tokens_per_second or 0)
    return Bench(
        device=timed[0].starts[0].device.name,
        ranks=ranks,
        lead=fastest.speed_vs_peer,
        lead_interval=fastest.speed_vs_peer_interval,
        rows=rows,
        matmul_flops=rates,
    )


def _by_name(override: str) -> str:
    """So that the config's own part keeps its options in a sweep over parts."""
    key, _, value = override.partition("=")
    return f"{key}.name={value}" if key in PART_KEYS.values() and "{" not in value else override


def _sweep(sweep: str, base: RunSpec, ranks: int) -> list[str]:
    """KEY=A,B as overrides. A key alone stands for all its values, where they are few."""
    key, _, listed = (part.strip() for part in sweep.partition("="))
    share, imported = rows_per_rank(base.config.train, ranks), run_code(base.code)
    known: dict[str, Any] = {key: available(kind, imported) for kind, key in PART_KEYS.items()}
    known |= dict.fromkeys(["train.compile", "train.deterministic"], ("false", "true"))
    known["train.microbatch_size"] = even_sizes(share)
    if not listed and key not in known:
        raise UserError(f"--sweep {key} needs its values, as in --sweep train.loss_chunk=0,2048.")
    values = re.findall(r"(?:\{.*?\}|\[.*?\]|[^,])+", listed)  # at the commas between them
    return [f"{key}={value.strip()}" for value in values] or [f"{key}={v}" for v in known[key]]


def _peer_configs(config: Config) -> list[Config]:
    """Eager and compiled in every precision that we might use, and free to be unrepeatable."""
    precisions = [config.train.precision]
    if precisions == ["auto"] and choose_device(config.train).target.type == "cpu" and has_bf16():
        precisions = ["fp32", "bf16"]
    shape = ModelConfig(**config.model.model_dump(include={*SHAPE_KEYS, "drop_rate"}))
    free = {"deterministic": False, "loss_chunk": None, "optimizer": "adamw", "schedule": "cosine"}
    return [
        config.updated(
            model=dict(shape), train=free | {"precision": precision, "compile": compiled}
        )
        for precision in precisions
        for compiled in (False, True)
    ]


def _row(case: Case, ranks: int, matmul_rates: dict[str, float]) -> Row:
    row = Row(name=case.name, settings=case.settings, error=case.error)
    if case.error:
        return row
    first, model = case.starts[0], case.config.model
    tokens = case.config.train.batch_size * model.context_length
    rates = [tokens / turn.step_seconds for turn in case.turns.values()]
    low, rate, high = statistics.quantiles(rates, method="inclusive")
    flops = rate * flops_per_token(model) / ranks

    row.compiled, row.precision = first.device.compiled, first.device.precision
    row.tokens_per_second, row.spread = rate, (low, high)
    row.microbatch_size = first.microbatch_size
    row.peak_memory_bytes = memory = _peak_bytes(case)
    row.compile_seconds = row.compiled * max(0.0, first.first_step_seconds - tokens / rate)
    row.mfu = first.device.mfu(flops)
    row.matmul_share = (
        flops / matmul_rates[row.precision] if row.precision in matmul_rates else None
    )

    if leads := {peer: _lead(case, peer) for peer in case.peers if not peer.error}:
        best = min(leads, key=leads.__getitem__)
        row.speed_vs_peer, row.speed_vs_peer_interval = leads[best]
        row.memory_vs_peer = memory / _peak_bytes(best)
    return row


def _peak_bytes(case: Case) -> int:
    """The lowest process's, because only the first one's can include the compiler's own memory."""
    return min({heat: turn.peak_bytes for (heat, _), turn in case.turns.items()}.values())


def _lead(ours: Case, peer: Case) -> tuple[float, tuple[float, float]]:
    """The geometric mean of our rate over the peer's in the same pass, and its 95% t interval."""
    logs = [math.log(peer.turns[k].step_seconds / t.step_seconds) for k, t in ours.turns.items()]
    mean = statistics.fmean(logs)
    reach = stats.t.isf(0.025, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), (math.exp(mean - reach), math.exp(mean + reach))
