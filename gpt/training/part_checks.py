"""Check a run's parts before it starts."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch

from gpt.config import Config
from gpt.config.choice import PART_KEYS
from gpt.errors import UserError
from gpt.model.registry import REGISTRY, factory_of, is_ours
from gpt.model.seeding import CPU
from gpt.model.size import has_only_our_parts
from gpt.optim.schedule import Schedule
from gpt.parts.checks import check_model
from gpt.parts.checks.bf16 import bf16_obstacle
from gpt.parts.checks.traits import unzeroed_parts
from gpt.parts.code import Code
from gpt.parts.tiny_model import noisy_tiny_model
from gpt.training.code_identity import own_kinds
from gpt.training.devices.device import Device
from gpt.training.devices.world import World, process_group
from gpt.training.optimizer_checks import check_optimizer
from gpt.training.unread_settings import check_own_parts

CHECKED_LAYERS = 12
ALONE = World(Device(CPU, "cpu", "fp32", compiled=False))


def check_parts(config: Config, code: Code, world: World = ALONE, *, is_new: bool = True) -> None:
    """Refuse what cannot work. Every rank has to call it.

    A run that has begun may carry on with a setting that it has ignored from its start.
    """
    world.run_on_all_ranks(
        lambda: check_model(noisy_tiny_model(_no_deeper_than_needed(config).model))
    )
    _check_schedule(config)
    with optimizers_group(config, world):
        if not is_ours("optimizer", config.train.optimizer):
            check_optimizer(config, world)
        if is_new:
            check_own_parts(config, code, world)


def check_kept_steps(config: Config, first_step: int = 0) -> None:
    """`first_step` is the one at which a branch leaves its parent."""
    steps = Schedule.of(config).steps
    for step in config.train.keep_steps:
        if step > steps:
            raise UserError(
                f"train.keep_steps has {step:,}, but the run ends at step {steps:,}. Drop it."
            )
        if step < first_step:
            raise UserError(
                f"train.keep_steps has {step:,}, but the branch begins at step {first_step:,}. "
                "Drop it, or branch from an earlier checkpoint."
            )


def optimizers_group(config: Config, world: World) -> AbstractContextManager[None]:
    """A user's optimizer may call torch.distributed, even in a lone process."""
    factory = factory_of("optimizer", config.train.optimizer)
    is_known = str(getattr(factory, "__module__", "")).startswith(("gpt.", "torch."))
    return nullcontext() if is_known else process_group(world.device)


def warnings_on_parts(config: Config) -> Iterator[str]:
    """On what works, but perhaps not as it was meant."""
    for kind in own_kinds(config):
        choice = config.choices[kind]
        if REGISTRY[kind].get(choice) not in (None, factory_of(kind, choice)):
            yield f"{PART_KEYS[kind]} {choice} is your part, and not the shipped one of that name."
    yield from _half_precision_warnings(config)
    if has_only_our_parts(config.model):
        return
    for part in unzeroed_parts(noisy_tiny_model(config.model)):
        yield (
            f"{part} has no layer named `out`, so none of its layers starts "
            f"{'at zero' if config.model.zero_init else 'smaller'} as the shipped ones' do. Name "
            "the layers that write to the residual stream in its `output_layers`."
        )


def _no_deeper_than_needed(config: Config) -> Config:
    """Our own blocks repeat. A user's may do something new at any depth."""
    if not has_only_our_parts(config.model):
        return config
    layers = min(config.model.n_layers, CHECKED_LAYERS)
    return config.model_copy(update={"model": config.model.model_copy(update={"n_layers": layers})})


def _half_precision_warnings(config: Config) -> list[str]:
    """A CPU falls back on fp32. For a GPU the trial is only a hint, as its autocast differs."""
    device = config.train.device
    is_for_gpu = device == "cuda" or (device == "auto" and torch.cuda.is_available())
    obstacle = is_for_gpu and config.train.precision == "auto" and bf16_obstacle(config.model)
    if not obstacle:
        return []
    return [f"A GPU trains in half precision. Tried in that way on the CPU, {obstacle}."]


def _check_schedule(config: Config) -> None:
    name, plan = f"train.schedule {config.train.schedule}", Schedule.of(config)
    rates = plan.sample_schedule()
    if not all(0 <= rate < math.inf for rate in rates):
        raise UserError(f"{name} gives a negative or infinite rate. Return a share of the peak.")
    if rates != plan.sample_schedule():
        raise UserError(
            f"{name} gives another rate when it is asked again, so a run could not resume. Compute "
            "the rate from the step alone."
        )
