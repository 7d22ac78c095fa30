"""What `train --dry-run` checks and says."""

from pathlib import Path

from gpt import console, files
from gpt.config import Config
from gpt.config.loading import Setting, build_config
from gpt.model.size import count_active_parameters
from gpt.records.run_folder import RunFolder
from gpt.training.checkpointing.writer import check_room
from gpt.training.code_check import OWN_FOLDER, CodeGuard
from gpt.training.devices.microbatch import even_sizes, rows_per_rank
from gpt.training.forecast import Machine, cost_fields
from gpt.training.parents import own_parent
from gpt.training.part_checks import ALONE, check_spec
from gpt.training.preflight import Preflight, lacks_its_gpu
from gpt.training.spec import Loader, RunSpec, resolve


def describe_run(
    settings: list[Setting],
    datasets: Path,
    folder: RunFolder,
    ranks: int,
    price: float | None,
    trust_code: bool,
    accept_code_change: bool,
) -> dict[str, str]:
    remembered = own_parent(folder) if build_config(settings).train.parent else None
    spec = resolve(settings, Loader(trust_code), remembered)
    config, steps = spec.config, spec.schedule.steps
    check_spec(spec, settings, ALONE, ranks, is_new=not folder.checkpoints())
    preflight = Preflight(spec, datasets, ranks, is_dry=True)
    preflight.check_folder(folder, config.train.seed, OWN_FOLDER)
    CodeGuard(datasets, accept_code_change).check(preflight.code_change(folder), OWN_FOLDER)
    if config.train.init_from and not config.train.branch_from and not remembered:
        spec.initial_model()  # which checks that the parent's weights fit

    fields = _size(spec, ranks, folder)
    left = preflight.steps_left(folder)
    if left != steps:
        fields["Still to do"] = "nothing" if left is None else f"{left:,} steps and the test"
    if left is not None:
        folder.check_is_ours()
        files.check_can_make(folder.path)
        if not lacks_its_gpu(config):  # in which case it will run on another machine
            check_room(folder, spec.schedule, steps - left, steps)
        fields |= _cost(config, left, ranks, price)
    if preflight.unchecked:
        fields["Not checked"] = "; ".join(preflight.unchecked)
    return fields


def describe_disk(needed: int, folder: Path) -> str:
    free = files.free_space(folder)
    shortage = f", but this machine has only {console.size(free)} free" if needed > free else ""
    return console.size(needed) + shortage


def _size(spec: RunSpec, ranks: int, folder: RunFolder) -> dict[str, str]:
    schedule, config = spec.schedule, spec.config
    active = count_active_parameters(config.model)
    rows, most = rows_per_rank(config.train, ranks), config.train.microbatch_size
    if most == "auto":
        batch = f"{ranks} × {rows} (ranks × sequences), in microbatches that suit the device"
    else:
        size = even_sizes(rows, most)[-1]
        batch = f"{ranks} × {rows // size} × {size} (ranks × microbatches × sequences)"
    return {
        "Parameters": f"{schedule.parameters:,}",
        **({"Active parameters": f"{active:,}"} if active < schedule.parameters else {}),
        "Steps": f"{schedule.steps:,}",
        "Tokens": f"{schedule.tokens:,} ({schedule.tokens_per_step:,} per step)",
        "Warm-up": f"{schedule.warmup_steps:,} steps",
        "Batch": batch,
        "Disk for the run": describe_disk(schedule.disk_needed(), folder.path),
        "Disk for the data": "at least "
        + console.size(2 * schedule.tokens / config.data.max_epochs),
    }


def _cost(config: Config, steps: int, ranks: int, price: float | None) -> dict[str, str]:
    """Without torchrun, for as many of the machine's GPUs as can share the batch."""
    advice = {}
    machine = Machine.of(config, ranks)
    best = even_sizes(config.train.batch_size, machine.count)[-1]
    if machine.gpu and best > ranks:
        advice = {"GPUs": f"use {best}, with torchrun --nproc_per_node={best}"}
        ranks = best if ranks == 1 else ranks
    forecast = machine.forecast(config, steps, ranks, machine.count)
    where, gpus = machine.describe(ranks, machine.count), ranks if machine.gpu else 1
    return cost_fields([forecast.seconds], where, forecast.basis, gpus, price) | advice
