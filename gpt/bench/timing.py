"""The measurements. Each runs in a process of its own, so its peak memory is its own."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from gpt.config import Config
from gpt.model.build import build_model
from gpt.training.device import Device, open_device
from gpt.training.step import Trainer, explain_failures
from gpt.training.world import join_world

MIN_STEPS = 3
LR_FACTOR = 0.01  # as in early warm-up, where no model blows up on random tokens


@dataclass(frozen=True)
class Timing:
    device: Device
    step_seconds: list[float]
    first_step_seconds: float
    peak_bytes: int


def time_steps(config: Config, is_peer: bool, seconds: float, trace: Path | None) -> Timing:
    if is_peer:
        from gpt.bench.peer import PeerTrainer

    with join_world(config.train) as world, explain_failures(config, world.size):
        trainer = (
            PeerTrainer(config, world)
            if is_peer
            else Trainer(build_model(config.model, config.train.seed), config, world)
        )
        shape = (config.train.batch_size // world.size, config.model.context_length + 1)

        def step() -> object:
            return trainer.step(1, torch.randint(config.model.vocab_size, shape), LR_FACTOR)

        first, second = _timed(step, world.device), _timed(step, world.device)
        count = max(MIN_STEPS, round(seconds / world.gather(second)[0]))
        times = [_timed(step, world.device) for _ in range(count)]
        timing = Timing(world.device, times, first, max(world.gather(world.device.peak_memory())))
        if trace:
            with torch.profiler.profile() as profile:
                _timed(step, world.device)
            if world.rank == 0:
                profile.export_chrome_trace(str(trace))
    return timing


def matmul_rate(config: Config, local_rank: int, seconds: float) -> float:
    """The best FLOP/s of a large square product in the run's precision."""
    device = open_device(config.train, local_rank)
    side = 8192 if device.is_cuda else 2048 if device.precision == "fp32" else 512
    a, b = torch.randn(2, side, side, device=device.target, dtype=device.dtype)
    times: list[float] = []
    while sum(times) < seconds or len(times) < MIN_STEPS:
        times.append(_timed(lambda: a @ b.T, device))
    return 2 * side**3 / min(times)


def _timed(work: Callable[[], object], device: Device) -> float:
    started = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - started
