"""`gptlab bench`: choose the rows of the table, time them, and compute their figures."""

import itertools
import math
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel
from scipy import stats

from gpt.bench.timing import matmul_rate
from gpt.bench.turns import Case, group_cases, time_group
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
    """The speed of our fastest row, divided by that of its fastest peer."""
    lead_interval: tuple[float, float] | None
    rows: list[Row]
    matmul_flops: dict[str, float]
    """The FLOP/s of a large matmul, in each precision that was timed."""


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
    """Under torchrun every rank calls this, and the processes that they start train together."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    loader = Loader(trust_code)
    base = resolve(read_settings(name, overrides), loader)
    ours: list[Case] = []
    peers: dict[Config, Case] = {}
    for variant in itertools.product(*(_sweep(sweep, base, ranks) for sweep in sweeps)):
        settings = read_settings(name, overrides)
        settings += override_settings(map(_keeping_options, variant), "--sweep")
        spec = resolve(settings, loader)
        rows_per_rank(spec.config.train, ranks)
        check_parts(spec)
        case = Case(spec.config, list(variant), spec.code)
        ours.append(case)
        if peer:
            for config in _peer_configs(case.config):
                case.peers.append(peers.setdefault(config, Case(config, case.settings, peer=peer)))

    rates: dict[str, float] = {}
    group_numbers = itertools.count()
    for _ in range(rounds):
        for cases, number in zip(group_cases(ours), group_numbers):
            time_group(cases, number, seconds, trace if number == 0 else None)
        timed = [case for case in ours if not case.error]
        if not timed:
            raise UserError(ours[0].error)
        by_precision = {case.starts[0].device.precision: case.config for case in timed}
        for precision, config in by_precision.items():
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


def _keeping_options(override: str) -> str:
    """In a sweep over parts, set only the name, so that the config's own part keeps its options."""
    key, _, value = override.partition("=")
    return f"{key}.name={value}" if key in PART_KEYS.values() and "{" not in value else override


def _sweep(sweep: str, base: RunSpec, ranks: int) -> list[str]:
    """Turn KEY=A,B into [KEY=A, KEY=B]. A KEY alone means all its values, if it has only a few."""
    key, _, listed = (part.strip() for part in sweep.partition("="))
    # Split at the commas that are not inside braces or brackets.
    values = re.findall(r"(?:\{.*?\}|\[.*?\]|[^,])+", listed)
    if values:
        return [f"{key}={value.strip()}" for value in values]
    if key == "train.microbatch_size":
        return [f"{key}={size}" for size in even_sizes(rows_per_rank(base.config.train, ranks))]
    if key in ("train.compile", "train.deterministic"):
        return [f"{key}=false", f"{key}=true"]
    for kind, part_key in PART_KEYS.items():
        if key == part_key:
            return [f"{key}={name}" for name in available(kind, run_code(base.code))]
    raise UserError(f"--sweep {key} needs its values, as in --sweep train.loss_chunk=0,2048.")


def _peer_configs(config: Config) -> list[Config]:
    """A peer runs eager and compiled, in each precision we might use, and not deterministically."""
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
    first = case.starts[0]
    model = case.config.model
    tokens = case.config.train.batch_size * model.context_length
    rates = [tokens / turn.step_seconds for turn in case.turns.values()]
    low, rate, high = statistics.quantiles(rates, method="inclusive")
    flops = rate * flops_per_token(model) / ranks

    row.compiled = first.device.compiled
    row.precision = first.device.precision
    row.tokens_per_second = rate
    row.spread = (low, high)
    row.microbatch_size = first.microbatch_size
    row.peak_memory_bytes = _peak_bytes(case)
    first_step_extra = first.first_step_seconds - tokens / rate
    row.compile_seconds = max(0.0, first_step_extra) if row.compiled else 0.0
    row.mfu = first.device.mfu(flops)
    if row.precision in matmul_rates:
        row.matmul_share = flops / matmul_rates[row.precision]

    speedups = {peer: _speedup(case, peer) for peer in case.peers if not peer.error}
    if speedups:
        fastest_peer = min(speedups, key=lambda peer: speedups[peer])
        row.speed_vs_peer, row.speed_vs_peer_interval = speedups[fastest_peer]
        row.memory_vs_peer = row.peak_memory_bytes / _peak_bytes(fastest_peer)
    return row


def _peak_bytes(case: Case) -> int:
    """The lowest peak among a row's processes, as the first one's includes the compiler's."""
    final_peaks = {group: turn.peak_bytes for (group, _), turn in case.turns.items()}
    return min(final_peaks.values())


def _speedup(ours: Case, peer: Case) -> tuple[float, tuple[float, float]]:
    """The geometric mean of our speed over the peer's in the same pass, and its 95% t interval."""
    logs = [math.log(peer.turns[k].step_seconds / t.step_seconds) for k, t in ours.turns.items()]
    mean = statistics.fmean(logs)
    margin = stats.t.isf(0.025, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin))
