"""Count what one rank's step asks of a GPU, on the null GPU. It shows no numerics and no speed."""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import click

from gpt.cli import main
from gpt.cli.common import Whole, echo, echo_fields, json_option, set_option
from gpt.config import Config
from gpt.config.loading import build_config, read_settings

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import null_gpu

OWN_GPU = 1  # so that a tensor that falls to the default, GPU 0, shows
SETTLING_STEPS = 11  # DDP times its first ten steps, and waits for the GPU to do so


@click.command(help=__doc__)
@click.argument("name", metavar="CONFIG")
@set_option
@click.option("--ranks", type=Whole(1), default=8, show_default=True)
@click.option(
    "--gpu",
    type=click.Choice(null_gpu.GPUS, case_sensitive=False),
    default="A100",
    show_default=True,
)
@json_option
def rehearse(name: str, overrides: tuple[str, ...], ranks: int, gpu: str, as_json: bool) -> None:
    settings = read_settings(name, [*overrides, "train.device=cuda"])
    build_config(settings)  # before torch, so that a typo is answered at once
    if not null_gpu.is_active():
        variables = os.environ | null_gpu.environment(gpu, OWN_GPU + 1)
        os.execve(sys.executable, [sys.executable, *sys.argv], variables)
    from gpt.training.spec import resolve

    counts = count_step(resolve(settings).config, ranks)
    if as_json:
        echo(json.dumps(counts, indent=2))
    else:
        echo_fields(counts)
        echo("\nThe null GPU computes nothing, so this shows no numerics and no speed.")


def count_step(config: Config, ranks: int) -> dict[str, object]:
    import torch
    from torch import distributed as dist
    from torch._dynamo.utils import counters

    from gpt.data.batches import Batch
    from gpt.model.build import construct
    from gpt.training.devices.device import open_device
    from gpt.training.devices.failures import explain_failures
    from gpt.training.devices.microbatch import rows_per_rank
    from gpt.training.devices.world import World
    from gpt.training.spec import RunSpec
    from gpt.training.trainer import Trainer

    rows = rows_per_rank(config.train, ranks)
    device = open_device(config.train, OWN_GPU)
    world = World(device, size=ranks)
    with null_gpu.requests() as start_up, explain_failures(config, world):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
        trainer = Trainer(construct(config.model, 0), RunSpec(config), world)
        trainer.settle_ddp_buckets()
        sequences = torch.zeros(rows, config.model.context_length + 1, dtype=torch.int64)
        batch = Batch.from_sequences(sequences, ranks)
        for step in range(1, SETTLING_STEPS + 1):
            trainer.train_step(trainer.schedule.at(step), batch)

    torch.cuda.reset_peak_memory_stats()
    with null_gpu.requests() as requests, triton_traffic() as moved:
        trainer.train_step(trainer.schedule.at(SETTLING_STEPS + 1), batch)
    peak = device.peak_memory()
    dist.destroy_process_group()

    kinds = Counter(kind for kind, *_ in requests)
    gpus = {int(words[1]) for words in start_up + requests if words[0] == "allocation"}
    return {
        "device": device.name,
        "precision": device.precision,
        "compiled": device.compiled,
        "microbatch_size": trainer.microbatch_size,
        "launches": kinds["launch"],
        "device_copies": kinds["copy"],
        "collectives": kinds["collective"],
        "host_syncs": kinds["sync"],
        "host_copies": kinds["upload"] + kinds["download"],
        "other_gpus_used": len(gpus - {OWN_GPU}),
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
        "triton_gb": round(sum(moved) / 1e9, 1),
        "peak_gib": round(peak / 2**30, 1),
        "host_us_per_product": round(product_seconds(device.target, device.dtype) * 1e6, 1),
    }


@contextmanager
def triton_traffic() -> Iterator[list[int]]:
    """Yield a list that gets the bytes of each tensor that a Triton kernel reads or writes."""
    import torch
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    moved: list[int] = []
    run = CachingAutotuner.run

    def counted(kernel: Any, *args: Any, **options: Any) -> Any:
        for name, value in zip(kernel.fn.arg_names, args):
            if isinstance(value, torch.Tensor):
                moved.append(value.nbytes * (2 if name.startswith("in_out") else 1))
        return run(kernel, *args, **options)

    with mock.patch.object(CachingAutotuner, "run", counted):
        yield moved


def product_seconds(target: Any, dtype: Any) -> float:
    """What torch spends on the host to queue a matrix product. Real cuBLAS adds its own share."""
    import torch

    matrix, result = torch.empty(2, 768, 768, device=target, dtype=dtype)
    times = []
    for _ in range(1000):
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        times.append(time.perf_counter() - started)
    return sorted(times)[len(times) // 2]


if __name__ == "__main__":
    main(rehearse)
