"""Check a run's settings and parts before it starts."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from gpt.config import Config, ModelConfig
from gpt.config.choice import PART_KEYS
from gpt.config.loading import Setting
from gpt.data.batches import Batch
from gpt.errors import UserError
from gpt.model.objective import Objective
from gpt.model.passes import fixed_ids
from gpt.model.registry import REGISTRY, factory_of, instantiate
from gpt.model.seeding import CPU, seeded
from gpt.model.size import has_only_our_parts
from gpt.parts.checks import check_model
from gpt.parts.checks.bf16 import bf16_obstacle
from gpt.parts.checks.probing import TRAINING_LENGTH, is_close
from gpt.parts.checks.tested import is_tested
from gpt.parts.checks.traits import unzeroed_parts
from gpt.parts.tiny_model import noisy_tiny_model
from gpt.training.devices.device import Device
from gpt.training.devices.microbatch import rows_per_rank
from gpt.training.devices.world import World, process_group
from gpt.training.optimizer_checks import check_optimizer
from gpt.training.spec import RunSpec, own_kinds
from gpt.training.unread_settings import check_own_parts, check_shipped_parts

CHECKED_LAYERS = 12
ALONE = World(Device(CPU, "cpu", "fp32", compiled=False))


def check_spec(
    spec: RunSpec, settings: list[Setting], world: World, ranks: int, *, is_new: bool
) -> None:
    """Refuse a run that cannot work, and warn of what may surprise. Every rank has to call it.

    A run that has begun may carry on with a setting that it has ignored from its start.
    """
    check_sizes(spec, ranks)
    if is_new:
        check_shipped_parts(spec.config, settings)
    check_parts(spec, world, is_new=is_new)
    for warning in world.run_on_all_ranks(lambda: list(warnings_on_parts(spec.config))):
        world.say(warning)


def check_sizes(spec: RunSpec, ranks: int) -> None:
    rows_per_rank(spec.config.train, ranks)
    first_step = spec.branch_point.manifest.step if spec.branch_point else 0
    last_step = spec.schedule.steps
    for step in spec.config.train.keep_steps:
        if step > last_step:
            raise UserError(
                f"train.keep_steps has {step:,}, but the run ends at step {last_step:,}. Drop it."
            )
        if step < first_step:
            raise UserError(
                f"train.keep_steps has {step:,}, but the branch begins at step {first_step:,}. "
                "Drop it, or branch from an earlier checkpoint."
            )


def check_parts(spec: RunSpec, world: World = ALONE, *, is_new: bool = True) -> None:
    """Try out the user's parts, and edited ones of ours. Our tests have tried the others."""
    config, own = spec.config, own_kinds(spec.config)
    if not is_tested(config.model) or "init" in own:
        world.run_on_all_ranks(lambda: check_model(noisy_tiny_model(_shallow(config.model))))
    if "schedule" in own:
        _check_schedule(spec)
    if "loss" in own:
        _check_loss(config)
    with optimizer_process_group(config, world):
        if "optimizer" in own:
            check_optimizer(config, world)
        if is_new:
            check_own_parts(config, spec.code, world)


def optimizer_process_group(config: Config, world: World) -> AbstractContextManager[None]:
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


def _shallow(config: ModelConfig) -> ModelConfig:
    """Our own blocks repeat. A user's may do something new at any depth."""
    if not has_only_our_parts(config):
        return config
    return config.model_copy(update={"n_layers": min(config.n_layers, CHECKED_LAYERS)})


def _half_precision_warnings(config: Config) -> list[str]:
    """A CPU falls back on fp32. For a GPU the trial is only a hint, as its autocast differs."""
    device = config.train.device
    is_for_gpu = device == "cuda" or (device == "auto" and torch.cuda.is_available())
    obstacle = is_for_gpu and config.train.precision == "auto" and bf16_obstacle(config.model)
    if not obstacle:
        return []
    return [f"A GPU trains in half precision. Tried in that way on the CPU, {obstacle}."]


def _check_schedule(spec: RunSpec) -> None:
    name = f"train.schedule {spec.config.train.schedule}"
    factors = spec.schedule.sample_lr_factors()
    if not all(0 <= factor < math.inf for factor in factors):
        raise UserError(f"{name} gives a negative or infinite rate. Return a fraction of the peak.")
    if factors != spec.schedule.sample_lr_factors():
        raise UserError(
            f"{name} gives another rate when it is asked again, so a run could not resume. Compute "
            "the rate from the step alone."
        )


@torch.no_grad()
def _check_loss(config: Config) -> None:
    name = f"train.loss {config.train.loss}"
    loss = instantiate("loss", config.train.loss, config.train)
    if isinstance(loss, nn.Module) and loss.state_dict():
        raise UserError(
            f"{name} has parameters or buffers, which a run would neither train nor save. Move "
            "them into a part of the model."
        )
    model = noisy_tiny_model(config.model).eval()
    length = min(model.config.context_length, TRAINING_LENGTH)
    batch = Batch.from_sequences(fixed_ids(2, length + 1, model.config.vocab_size))

    def total(scale: float) -> torch.Tensor:
        with seeded("loss"):
            return Objective(model, loss=loss)(batch, torch.tensor(scale))[0]

    before = dict(getattr(loss, "__dict__", {}))
    total(1.0)
    for attribute, value in getattr(loss, "__dict__", {}).items():
        if isinstance(value, int | float) and before.get(attribute) != value:
            raise UserError(
                f"{name} changes its attribute `{attribute}` as it runs. A checkpoint would not "
                "hold that, so the run could not resume. Compute the loss from its arguments alone."
            )
    if total(1.0).ndim or not is_close(4 * total(0.25), total(1.0)):
        raise UserError(
            f"{name} must return one number, `scale` times a sum over the tokens. Otherwise it "
            "would depend on the microbatch size. `prediction.cross_entropy` is scaled already."
        )
