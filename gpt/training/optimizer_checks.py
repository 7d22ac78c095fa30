"""Try a user's optimizer on a tiny version of the model, and refuse one that would mislead."""

import inspect
import json
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from gpt.config import Config
from gpt.errors import UserError
from gpt.model.build import construct
from gpt.model.seeding import seeded
from gpt.optim.optimizer import OptimizerWrapper
from gpt.parts.tiny_model import tiny_config
from gpt.training.devices.world import World

TRIAL_STEPS = 3
# Large ones are clipped, and tiny ones meet the optimizer's eps.
GRADIENT_SIZES = (1e-8, 1e-3, 1e-1, 1e-3, 0, 1e-2)
# gptlab calls the first two, and no algorithm needs the last to be called during a run.
KNOWN_METHODS = {*dir(torch.optim.Optimizer), "train", "eval", "reset"}


def check_optimizer(config: Config, world: World) -> None:
    """Every rank has to call it, because the optimizer may talk to the others."""
    name = f"train.optimizer {config.train.optimizer}"
    unbroken = trial(config, world)
    if config.train.learning_rate and are_equal(unbroken, trial(config, world, lr_factor=0.5)):
        raise UserError(
            f"{name} ignores its groups' `lr`, so it would have no warm-up and no schedule. Read "
            'group["lr"] in every step.'
        )

    resumed = _resumed(unbroken, trial(config, world, steps=0))
    for step in range(TRIAL_STEPS, 2 * TRIAL_STEPS):
        _feed_gradients(unbroken, step)
        _feed_gradients(resumed, step)
    if not all(world.gather(are_equal(unbroken, resumed))):
        raise UserError(
            f"{name} has state that a checkpoint cannot hold, so a run could not resume. Keep it "
            "in tensors, numbers and text, or in lists and dicts of them."
        )

    for method in _uncalled_methods(unbroken.inner):
        if any(world.gather(_may_change_the_run(method, config, world))):
            raise UserError(
                f"{name} has a method `{method}` that neither it nor gptlab calls, so it would run "
                "as another algorithm. gptlab calls only `step`, `train` and `eval`. Call it from "
                f"`step`, or if a run does not need it, rename it to `_{method}`."
            )


def trial(
    config: Config, world: World, steps: int = TRIAL_STEPS, lr_factor: float = 1
) -> OptimizerWrapper:
    """An optimizer after a few steps on made-up gradients."""
    model = construct(tiny_config(config.model), 0)
    with seeded("small weights"):  # so that a small update is not lost in rounding
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor.detach().normal_(std=0.05)
    optimizer = OptimizerWrapper(model.to(world.device.target), config.train, world)
    for step in range(steps):
        _feed_gradients(optimizer, step, lr_factor)
    return optimizer


def are_equal(one: OptimizerWrapper, other: OptimizerWrapper) -> bool:
    return all(a.allclose(b, 0, 0, equal_nan=True) for a, b in zip(one.trained, other.trained))


def _feed_gradients(optimizer: OptimizerWrapper, step: int, lr_factor: float = 1) -> None:
    with seeded("gradients", step, device=optimizer.trained[0].device):
        _make_up_gradients(optimizer, GRADIENT_SIZES[step % len(GRADIENT_SIZES)])
        optimizer.step(lr_factor)


def _make_up_gradients(optimizer: OptimizerWrapper, size: float) -> None:
    for tensor in optimizer.trained:
        tensor.grad = size * torch.randn_like(tensor)


def _resumed(original: OptimizerWrapper, fresh: OptimizerWrapper) -> OptimizerWrapper:
    saved = original.state()
    layout = json.loads(json.dumps(saved.layout))
    state = fresh.state().to_receive(layout, fresh.trained[0].device)
    for sources, targets in (saved.tensors, state.tensors), (original.parameters, fresh.parameters):
        for key, tensor in targets.items():
            tensor.detach().copy_(sources[key])
    fresh.load_state(state)
    return fresh


def _uncalled_methods(optimizer: Any) -> list[str]:
    """Its public ones that none of its own code names."""
    classes = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith("gpt.")]
    members = [(name, member) for kind in classes for name, member in vars(kind).items()]
    functions = [(name, member) for name, member in members if isinstance(member, FunctionType)]
    named = {word for _, member in functions for word in _names_in(inspect.unwrap(member).__code__)}
    public = {name for name, _ in functions if not name.startswith("_")}
    return sorted(public - named - KNOWN_METHODS)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _may_change_the_run(method: str, config: Config, world: World) -> bool:
    """A method that only reports something leaves the steps after it as they would have been."""
    plain, called = trial(config, world), trial(config, world)
    with seeded("further call"):
        _make_up_gradients(called, 100.0)
        try:
            getattr(called.inner, method)()
        except Exception:  # it needs arguments, or something else that only its caller knows
            return True
    for step in range(TRIAL_STEPS, 2 * TRIAL_STEPS):
        _feed_gradients(plain, step)
        _feed_gradients(called, step)
    return not are_equal(plain, called)
