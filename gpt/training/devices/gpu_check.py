"""`gptlab gpus`: check that the GPUs can run matmuls, compiled kernels and an all-reduce."""

import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor
from torch import distributed as dist

from gpt.config import TrainConfig
from gpt.errors import UserError, first_line
from gpt.training.devices.device import Device, compile_obstacle, open_device, why_no_cuda
from gpt.training.devices.world import join_world

ALL_REDUCE_BYTES = 652_000_000  # the reference model's gradients
ALL_REDUCE_REPEATS = 10
CONFIG = TrainConfig(device="cuda", compile=False, collective_timeout=60)


@dataclass(frozen=True)
class Finding:
    line: str
    passed: bool


def check_gpus() -> Iterator[Finding]:
    """Each GPU gets a process, as in a run. The checks carry on past one that fails."""
    if not torch.cuda.is_available():
        raise UserError(why_no_cuda())
    count = torch.cuda.device_count()
    yield from _on_every_gpu(_check_alone, count)
    if count == 1:
        yield Finding("There is one GPU, so no all-reduce to time.", True)
        return
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    findings = _on_every_gpu(_check_together, count, port)
    yield next((finding for finding in findings if not finding.passed), findings[0])


def _on_every_gpu(check: Callable[..., Finding], count: int, *args: int) -> list[Finding]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(count, spawn, max_tasks_per_child=1) as processes:
        outcomes = [processes.submit(check, index, count, *args) for index in range(count)]
        try:
            return [outcome.result() for outcome in outcomes]
        except BrokenExecutor:  # NCCL kills the process when a collective hangs
            return [
                Finding("A check's process died. Rerun with NCCL_DEBUG=INFO to see why.", False)
            ]


def _check_alone(index: int, count: int) -> Finding:
    task = "multiply matrices"
    remedy = "Check nvidia-smi, and reboot or replace the machine."
    try:
        device = open_device(CONFIG, index)
        ones = torch.ones(256, 256, device=device.target, dtype=device.dtype)
        _expect(ones @ ones, 256)

        task = "run a Triton kernel"
        remedy = "Until that is fixed, runs are not compiled, and so are slower."
        obstacle = compile_obstacle(device.target)
        if obstacle:
            raise RuntimeError(obstacle)
        _expect(torch.compile(lambda x: (2 * x).sum(1), fullgraph=True)(ones), 512)
    except RuntimeError as error:
        return Finding(f"GPU {index} cannot {task} ({first_line(error)}). {remedy}", False)
    return Finding(
        f"GPU {index}: {device.name} multiplies in {device.precision}, and runs Triton kernels.",
        True,
    )


def _check_together(index: int, count: int, port: int) -> Finding:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(count))
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index))
    try:
        with join_world(CONFIG) as world:
            seconds = _time_all_reduce(world.device, count)
    except (RuntimeError, UserError) as error:
        cause = first_line(error.__cause__ or error)
        return Finding(
            f"NCCL's all-reduce failed ({cause}). Rerun with NCCL_DEBUG=INFO to see why; on a "
            "machine with NVSwitch, check that nvidia-fabricmanager runs.",
            False,
        )
    bus_rate = ALL_REDUCE_BYTES * 2 * (count - 1) / count / seconds
    return Finding(
        f"NCCL sums {ALL_REDUCE_BYTES / 1e6:.0f} MB over {count} GPUs in {seconds * 1e3:.1f} ms, "
        f"a bus bandwidth of {bus_rate / 1e9:,.0f} GB/s.",
        True,
    )


def _time_all_reduce(device: Device, count: int) -> float:
    values = torch.ones(ALL_REDUCE_BYTES // 4, device=device.target)
    dist.all_reduce(values)
    _expect(values, count)
    started = time.perf_counter()
    for _ in range(ALL_REDUCE_REPEATS):
        dist.all_reduce(values)
    device.synchronize()
    return (time.perf_counter() - started) / ALL_REDUCE_REPEATS


def _expect(values: Tensor, right: int) -> None:
    if (values != right).any():
        raise RuntimeError("the result is wrong")
