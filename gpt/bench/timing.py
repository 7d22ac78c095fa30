"""Time training steps. Each row of the table gets its own process, to measure its peak memory."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from gpt.config import Config
from gpt.data.batches import Batch
from gpt.errors import UserError
from gpt.model.build import build_model
from gpt.optim.schedule import Schedule
from gpt.parts.code import Code
from gpt.training.devices.cpu import has_bf16
from gpt.training.devices.device import Device, open_device
from gpt.training.devices.failures import OutOfMemoryError, explain_failures
from gpt.training.devices.microbatch import microbatch_size, rows_per_rank
from gpt.training.devices.world import World, join_world
from gpt.training.spec import RunSpec, bind_parts
from gpt.training.trainer import Trainer

MIN_MATMULS = 3
LR_FACTOR = 0.01  # as in early warm-up, where no model blows up on random tokens
SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Start:
    device: Device
    microbatch_size: int
    first_step_seconds: float


@dataclass(frozen=True)
class Turn:
    step_seconds: float
    peak_bytes: int


class StepTimer:
    """A process that holds a trainer, and takes steps when asked.

    Every rank reports the slowest rank's time, so all ranks ask for the same number of steps next.
    """

    def __init__(self, config: Config, code: Code, peer: str | None, trace: Path | None) -> None:
        self.pipe, child_end = SPAWN.Pipe()
        self.process = SPAWN.Process(target=_serve, args=(child_end, config, code, peer, trace))
        self.process.start()
        child_end.close()

    def start(self) -> Start:
        return self._answer()

    def turn(self, steps: int) -> Turn:
        with suppress(ConnectionError):
            self.pipe.send(steps)
        return self._answer()

    def close(self) -> None:
        self.pipe.close()
        self.process.join()

    def _answer(self) -> Any:
        try:
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            if (self.process.exitcode or 0) > 0:
                raise UserError("The process failed with the error above.") from None
            raise OutOfMemoryError(
                "The process was killed, probably for lack of memory. Lower train.microbatch_size."
            ) from None
        if isinstance(answer, UserError):
            raise answer
        return answer


def _serve(
    pipe: Connection, config: Config, code: Code, peer: str | None, trace: Path | None
) -> None:
    try:
        config = bind_parts(config, code)
        with join_world(config.train) as world, explain_failures(config, world):
            world = world.for_run(Schedule.of(config))
            _take_turns(pipe, config, world, peer, trace)
    except UserError as error:
        pipe.send(error)
    except KeyboardInterrupt:  # the parent reports it
        pass


def _take_turns(
    pipe: Connection, config: Config, world: World, peer: str | None, trace: Path | None
) -> None:
    if peer:
        from gpt.bench.peer import PeerTrainer

    device = world.device
    trainer = (
        PeerTrainer(config, world, peer)
        if peer
        else Trainer(build_model(config.model, config.train.seed), RunSpec(config), world)
    )
    shape = (rows_per_rank(config.train, world.size), config.model.context_length + 1)

    def step() -> object:
        sequences = torch.randint(config.model.vocab_size, shape)
        if not isinstance(trainer, Trainer):
            return trainer.step(1, sequences, LR_FACTOR)
        first_step = trainer.schedule.at(1)._replace(lr_factor=LR_FACTOR)
        return trainer.train_step(first_step, Batch.from_sequences(sequences, world.size))

    first = _timed(step, device)
    if trace:
        step()
        with torch.profiler.profile() as profile:
            profile.add_metadata("gptlab", "trace")  # so that a later --trace may replace the file
            _timed(step, device)
        if world.rank == 0:
            profile.export_chrome_trace(str(trace))
    answer: Start | Turn = Start(device, microbatch_size(config, world.size, device), first)

    with suppress(EOFError):
        while True:
            device.release_memory()  # for the other rows
            pipe.send(answer)
            steps = pipe.recv()
            _timed(step, device)  # a warm-up step, which allocates the released memory again
            seconds = _timed(step, device, steps) / steps
            answer = Turn(max(world.gather(seconds)), max(world.gather(device.peak_memory())))


def matmul_rate(config: Config, local_rank: int, seconds: float) -> float:
    """The best FLOP/s of a large square matmul in the run's precision."""
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(_matmul_rate, config, local_rank, seconds).result()


def _matmul_rate(config: Config, local_rank: int, seconds: float) -> float:
    device = open_device(config.train, local_rank)
    device.tune_for(config.model)
    if device.is_cuda:
        side = 8192
    elif device.precision == "fp32" or (device.precision == "bf16" and has_bf16()):
        side = 2048
    else:  # the CPU emulates this precision, which is slow
        side = 512
    a, b = torch.randn(2, side, side, device=device.target, dtype=device.dtype)
    times: list[float] = []
    while sum(times) < seconds or len(times) < MIN_MATMULS:
        times.append(_timed(lambda: a @ b.T, device))
    return 2 * side**3 / min(times)


def _timed(work: Callable[[], object], device: Device, repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    device.synchronize()
    return time.perf_counter() - started
