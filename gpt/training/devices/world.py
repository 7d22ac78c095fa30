"""The ranks of a run, and the few ways in which they talk. A lone process is a world of one.

Decisions are taken on the hosts and travel by gloo. Only tensors that are on a GPU go through NCCL.
"""

import gc
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from gpt.config import TrainConfig
from gpt.console import STDERR, library_output_to, say
from gpt.errors import RankLostError, UserError, first_line
from gpt.optim.schedule import Schedule
from gpt.training.devices import cpu, host_memory
from gpt.training.devices.cpu import CpuMode
from gpt.training.devices.device import Device, choose_device, open_device

T = TypeVar("T")

JOIN_SECONDS = 600
ROUTES = Path("/proc/net/route")
# Later versions of torch have renamed it.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclass(frozen=True)
class World:
    device: Device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    launch: str = ""
    """Names this launch, the same on every rank."""

    def for_run(self, schedule: Schedule, began_in: str | None = None) -> "World":
        """Make the choices that depend on the run's size, alike on all ranks.

        `began_in` is the precision of the checkpoint that this rank would carry on from.
        """
        cores = self.size * torch.get_num_threads()
        mode = self.gather(CpuMode.from_environment() or cpu.fastest_mode(schedule, cores))[0]
        wanted = self.first_found(began_in) or mode.precision
        has_bf16 = all(self.gather(cpu.has_bf16()))
        precision = "bf16" if wanted == "bf16" and has_bf16 else "fp32"
        mode = CpuMode(precision, mode.compiled, mode.note if precision == "fp32" else None)
        device = choose_device(schedule.train, self.local_rank, self.size, mode)
        if began_in == "bf16" and device.precision == "fp32":
            device = device.with_note("The run began in bf16, and carries on in fp32 on this CPU.")
        device.tune_for(schedule.model)
        if device.target.type == "cpu":
            host_memory.keep_freed_memory()
        if not all(self.gather(device.compiled)) and device.compiled:
            device = device.eager("another machine cannot compile")
        return replace(self, device=device)

    def say(self, message: str) -> None:
        if self.rank == 0:
            say(message)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, on the host."""
        tensor = tensor.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def first_found(self, value: T | None) -> T | None:
        """That of the first rank that has one, on every rank."""
        found = [value for value in self.gather(value) if value is not None]
        return found[0] if found else None

    def concatenate(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, one after another, on the device."""
        if self.size == 1:
            return tensor
        whole = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        _all_gather(whole, tensor)
        return whole

    def copy_from(self, source: int, tensor: Tensor) -> None:
        if self.size > 1:
            whole = tensor.detach().contiguous()
            dist.broadcast(whole.view(-1).view(torch.uint8), source)  # gloo lacks some types
            tensor.detach().copy_(whole)

    def run_on_all_ranks(self, job: Callable[[], T]) -> T:
        """Run a job that has no collectives on every rank. If one rank refuses, all do.

        The job may outlast the collective timeout, as a download does: it runs on a thread while
        the ranks keep asking each other whether they are done.
        """
        if self.size == 1:
            return job()
        outcome = in_background(job)
        pause = 0.001
        while True:
            done = outcome.done()
            error = outcome.exception() if done else None
            states = self.gather((done, str(error) if isinstance(error, UserError) else None))
            refusals = [message for _, message in states if message]
            if refusals:
                raise UserError(refusals[0])
            if all(finished for finished, _ in states):
                return outcome.result()
            pause = min(2 * pause, 0.2)
            time.sleep(pause)


def in_background(job: Callable[[], T]) -> Future[T]:
    """On a daemon thread, which unlike an executor's does not hold up the exit after Ctrl-C."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome


@contextmanager
def join_world(config: TrainConfig) -> Iterator[World]:
    size, local_rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_RANK", 0))
    device = open_device(config, local_rank, size)
    if size == 1:
        yield World(device, launch=uuid.uuid4().hex)
        return

    try:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
        # An NCCL timeout leaves this in torchrun's store, where it would abort every restart.
        store.delete_key("exception_dump")
        launch = _name_launch(store, rank, size)
        interface = _interface_for_gloo()
        if interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        with library_output_to(STDERR):
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.is_cuda else "gloo",
                store=dist.PrefixStore(launch, store),
                rank=rank,
                world_size=size,
                timeout=timedelta(seconds=config.collective_timeout),
                device_id=device.target if device.is_cuda else None,
            )
        world = World(device, rank, size, local_rank, launch)
        yield world
        # torchrun kills the other ranks as soon as one leaves with a failure, or with "diverged".
        world.sum(torch.zeros(1))
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise RankLostError(first_line(error)) from error
        raise
    gc.collect()  # DDP's cycles would keep the group's threads alive into the interpreter's exit
    # Not on the way out of an error: closing the group would wait for the other ranks.
    dist.destroy_process_group()


@contextmanager
def process_group(device: Device) -> Iterator[None]:
    """That of the ranks, or for a lone process a group of one."""
    if dist.is_initialized():
        yield
        return
    backend = "cpu:gloo,cuda:nccl" if device.is_cuda else "gloo"
    with Path(os.devnull).open("w") as nowhere, library_output_to(nowhere.fileno()):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _interface_for_gloo() -> str | None:
    """The default route's, where other machines could not reach the one that gloo would choose.

    gloo listens on the address of the host's name, which Ubuntu maps to 127.0.1.1.
    """
    is_alone = os.environ.get("LOCAL_WORLD_SIZE") in (None, os.environ["WORLD_SIZE"])
    if is_alone or os.environ["MASTER_ADDR"].startswith(("localhost", "127.")):
        return None
    with suppress(socket.gaierror):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return None
    routes = map(str.split, ROUTES.read_text().splitlines()) if ROUTES.exists() else ()
    return next((name for name, destination, *_ in routes if destination == "00000000"), None)


def _name_launch(store: dist.Store, rank: int, size: int) -> str:
    """Agree on a fresh name, under which to keep this launch's keys.

    torchrun keeps its store over restarts, and a rank that reads a dead peer's address from it
    fails or hangs. Each rank asks under a name of its own, so no stale answer can reach it.
    """
    name = uuid.uuid4().hex
    if rank > 0:
        store.set(f"gptlab/asks/{rank}", name)
        launch = store.get(f"gptlab/answer/{name}").decode()
        store.add(f"gptlab/joined/{launch}", 1)
        return launch

    deadline = time.monotonic() + JOIN_SECONDS
    while store.add(f"gptlab/joined/{name}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RankLostError(f"not every rank joined within {JOIN_SECONDS} seconds")
        for other in range(1, size):
            store.set(f"gptlab/answer/{store.get(f'gptlab/asks/{other}').decode()}", name)
        time.sleep(0.02)
    return name
