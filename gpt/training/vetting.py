"""Check a run's parts before it starts, and record which code they are."""

import json

import numpy as np
import torch

import gpt
from gpt.config import Config
from gpt.config.choice import Choice
from gpt.config.loading import part_key
from gpt.errors import UserError
from gpt.model.build import construct
from gpt.model.registry import factory_of, is_ours
from gpt.model.size import has_only_our_parts
from gpt.parts.checks import check_model
from gpt.parts.checks.bf16 import bf16_obstacle
from gpt.parts.checks.traits import depends_on_microbatch, unzeroed_parts
from gpt.parts.code import Code
from gpt.parts.extract import extract, numbers_by_function
from gpt.parts.miniature import miniature
from gpt.parts.options import defaults_of
from gpt.parts.provenance import CHECKSUMS, Checkout
from gpt.records.code_folder import DIFF_FILE, Snapshot
from gpt.records.identity import CodeRecord
from gpt.training.behaviour import (
    ALONE,
    feed_gradients,
    measure_behaviour,
    noisy_miniature,
    rounding_signature,
    sample_schedule,
    small_weights,
)
from gpt.training.optim.updater import Updater
from gpt.training.plan import Plan

TRIAL_STEPS = 3
CHECKED_LAYERS = 12


def check_parts(config: Config) -> list[str]:
    """Refuse what cannot work. Returns remarks on what works, but perhaps not as it was meant."""
    model = noisy_miniature(_no_deeper_than_needed(config))
    check_model(model)
    _check_schedule(config)
    if (last := max(config.train.keep_steps, default=0)) > (steps := Plan.of(config).steps):
        raise UserError(
            f"train.keep_steps has {last:,}, but the run ends at step {steps:,}. Drop it."
        )
    if not is_ours("optimizer", config.train.optimizer):
        _check_optimizer(config)
    return _half_precision_warnings(config) + [
        f"{part} has no layer named `out`, so none of its layers starts "
        f"{'at zero' if config.model.zero_init else 'smaller'} as the shipped ones' do. Name the "
        "layers that write to the residual stream in its `output_layers`."
        for part in unzeroed_parts(model)
    ]


def describe_code(config: Config, code: Code, checkout: Checkout) -> CodeRecord:
    own = own_choices(config)
    options: dict[str, object] = {}
    for kind, choice in config.choices.items():
        options |= defaults_of(kind, choice, factory_of(kind, choice))
    options |= {k: v for k, v in config.fixed_settings().items() if part_key(k) not in (None, k)}
    try:
        numbers = numbers_by_function(extract(code, own.items()))
    except UserError:  # only an export needs them cut out
        numbers = {}
    behaviour = measure_behaviour(config)
    if config.train.init_from:
        del behaviour["init"]
    return CodeRecord(
        version=gpt.__version__,
        commit=checkout.commit,
        files=code.checksums,
        package=CHECKSUMS,
        own_kinds=list(own),
        options=options,
        numbers=numbers,
        rounding=rounding_signature(),
        parameters=Plan.of(config).parameters,
        depends_on_microbatch=depends_on_microbatch(noisy_miniature(config)),
        behaviour=behaviour,
    )


def take_snapshot(code: Code, checkout: Checkout) -> Snapshot:
    diff = {DIFF_FILE: checkout.diff} if checkout.diff else {}
    return Snapshot(code.files | diff, gpt.__version__, checkout.commit)


def own_choices(config: Config) -> dict[str, Choice]:
    """The user's parts, by kind."""
    return {kind: choice for kind, choice in config.choices.items() if not is_ours(kind, choice)}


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
    name, plan = f"train.schedule {config.train.schedule}", Plan.of(config)
    rates = sample_schedule(plan)
    if not (np.isfinite(rates) & (rates >= 0)).all():
        raise UserError(f"{name} gives a negative or infinite rate. Return a share of the peak.")
    if not np.array_equal(rates, sample_schedule(plan)):
        raise UserError(
            f"{name} gives another rate when it is asked again, so a run could not resume. Compute "
            "the rate from the step alone."
        )


def _check_optimizer(config: Config) -> None:
    def new_updater() -> Updater:
        small_weights(model := construct(miniature(config.model), 0))
        return Updater(model, config.train, ALONE)

    def are_equal(one: Updater, other: Updater) -> bool:
        pairs = zip(one.trained, other.trained)
        return all(a.allclose(b, 0, 0, equal_nan=True) for a, b in pairs)

    unbroken, slower, resumed = new_updater(), new_updater(), new_updater()
    for step in range(TRIAL_STEPS):
        feed_gradients(unbroken, step)
        feed_gradients(slower, step, lr_factor=0.5)
    name = f"train.optimizer {config.train.optimizer}"
    if config.train.learning_rate and are_equal(unbroken, slower):
        raise UserError(
            f"{name} ignores its groups' `lr`, so it would have no warm-up and no schedule. Read "
            'group["lr"] in every step.'
        )

    saved = unbroken.state()
    state = resumed.state().to_receive(json.loads(json.dumps(saved.layout)), torch.device("cpu"))
    for source, target in (saved.tensors, state.tensors), (unbroken.parameters, resumed.parameters):
        for key, tensor in target.items():
            tensor.detach().copy_(source[key])
    resumed.load_state(state)
    for step in range(TRIAL_STEPS, 2 * TRIAL_STEPS):
        feed_gradients(unbroken, step)
        feed_gradients(resumed, step)
    if not are_equal(unbroken, resumed):
        raise UserError(
            f"{name} has state that a checkpoint cannot hold, so a run could not resume. Keep it "
            "in tensors, numbers and text, or in lists and dicts of them."
        )
