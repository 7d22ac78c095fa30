"""What `train --dry-run` checks and says."""

from pathlib import Path

from gpt import console, files
from gpt.config.loading import Setting, build_config
from gpt.model.size import count_active_parameters
from gpt.records.run_folder import RunFolder
from gpt.training.checkpointing.resume import OWN_FOLDER
from gpt.training.checkpointing.writer import check_room
from gpt.training.devices.microbatch import even_sizes, rank_share
from gpt.training.forecast import Machine, cost_fields
from gpt.training.parents import own_parent
from gpt.training.part_checks import check_parts, warnings_on_parts
from gpt.training.preflight import Preflight, lacks_its_gpu
from gpt.training.spec import Resolver
from gpt.training.unread_settings import check_shipped_parts


def describe_run(
    settings: list[Setting],
    datasets: Path,
    folder: RunFolder,
    ranks: int,
    price: float | None,
    trust_code: bool,
    accept_code_change: bool,
) -> dict[str, str]:
    own = own_parent(folder) if build_config(settings).train.parent else None
    recipe = Resolver(trust_code).resolve(settings, own)
    config = recipe.config
    is_new = not folder.checkpoints()
    if is_new:
        check_shipped_parts(config, settings)
    check_parts(config, recipe.code, is_new=is_new)
    for remark in warnings_on_parts(config):
        console.say(remark)
    preflight = Preflight(recipe, datasets, ranks, is_dry=True)
    preflight.check_folder(folder, config.train.seed, OWN_FOLDER)
    change = preflight.code_change(folder)
    if change and not accept_code_change:
        raise change.refusal(datasets, OWN_FOLDER)
    if (left := preflight.steps_left(folder)) is not None:
        folder.check_is_ours()
        files.check_can_make(folder.path)
        if not lacks_its_gpu(config):  # in which case it will run on another machine
            check_room(folder, preflight.plan, preflight.plan.steps - left, preflight.plan.steps)
    if config.train.init_from and not config.train.branch_from and not own:
        recipe.initial_model()

    fields = _size(preflight, ranks, folder)
    if left != preflight.plan.steps:
        fields["Still to do"] = "nothing" if left is None else f"{left:,} steps and the test"
    if left is not None:
        fields |= _cost(preflight, left, ranks, price)
    return fields | ({"Not checked": "; ".join(preflight.unchecked)} if preflight.unchecked else {})


def describe_disk(needed: int, folder: Path) -> str:
    free = files.free_space(folder)
    shortage = f", but this machine has only {console.size(free)} free" if needed > free else ""
    return console.size(needed) + shortage


def _size(preflight: Preflight, ranks: int, folder: RunFolder) -> dict[str, str]:
    plan, config = preflight.plan, preflight.recipe.config
    active = count_active_parameters(config.model)
    share, most = rank_share(config.train, ranks), config.train.microbatch_size
    if most == "auto":
        batch = f"{ranks} × {share} (ranks × sequences), in microbatches that suit the device"
    else:
        size = even_sizes(share, most)[-1]
        batch = f"{ranks} × {share // size} × {size} (ranks × microbatches × sequences)"
    return {
        "Parameters": f"{plan.parameters:,}",
        **({"Active parameters": f"{active:,}"} if active < plan.parameters else {}),
        "Steps": f"{plan.steps:,}",
        "Tokens": f"{plan.tokens:,} ({plan.tokens_per_step:,} per step)",
        "Warm-up": f"{plan.warmup_steps:,} steps",
        "Batch": batch,
        "Disk for the run": describe_disk(plan.disk_needed(), folder.path),
        "Disk for the data": "at least " + console.size(2 * plan.tokens / config.data.max_epochs),
    }


def _cost(preflight: Preflight, steps: int, ranks: int, price: float | None) -> dict[str, str]:
    """Without torchrun, for as many of the machine's GPUs as can share the batch."""
    config, advice = preflight.recipe.config, {}
    machine = Machine.of(config, ranks)
    if machine.gpu and (best := even_sizes(config.train.batch_size, machine.count)[-1]) > ranks:
        advice = {"GPUs": f"use {best}, with torchrun --nproc_per_node={best}"}
        ranks = best if ranks == 1 else ranks
    forecast = machine.forecast(config, steps, ranks, machine.count)
    where, gpus = machine.describe(ranks, machine.count), ranks if machine.gpu else 1
    return cost_fields([forecast.seconds], where, forecast.basis, gpus, price) | advice
