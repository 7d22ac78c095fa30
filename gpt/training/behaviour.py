"""What a run's code does, measured on a miniature of it. Equal behaviour is the same experiment.

A change to how this measures needs a new METHOD in records/identity.py.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpt.config import Config, TrainConfig
from gpt.model.build import build_model
from gpt.model.objective import Objective
from gpt.model.passes import add_noise, fixed_ids, gradients, keeping_buffers, measuring
from gpt.model.roles import roles
from gpt.model.seeding import CPU, seeded
from gpt.model.transformer import GPT
from gpt.parts.miniature import LONGEST, miniature
from gpt.records.identity import Summaries
from gpt.training.devices.device import Device
from gpt.training.devices.world import World
from gpt.training.optim.updater import Updater
from gpt.training.plan import Plan

TRAINING_LENGTH = 128
FAINT_EMBEDDINGS = 0.003  # at which a norm's eps matters
# Large ones are clipped, and tiny ones meet the optimizer's eps.
GRADIENT_SIZES = (1e-8, 1e-3, 1e-1, 1e-3, 0, 1e-2)
PROJECTIONS, MOST_STEPS = 2, 2**14
ALONE = World(Device(CPU, "cpu", "fp32", compiled=False))


def noisy_miniature(config: Config) -> GPT:
    """Zeros would hide what lies behind them, and a gain of one a missing factor."""
    model = build_model(miniature(config.model), 0)
    add_noise(model, 0.3, seed=0)
    return model


def measure_behaviour(config: Config) -> dict[str, Summaries]:
    start = build_model(miniature(config.model), 0)
    behaviour = {"init": _summaries(start.state_dict())}
    behaviour["optimizer"] = _summaries(_updates(start, config.train))
    behaviour["model"], behaviour["gradient"] = map(_summaries, _passes(noisy_miniature(config)))
    behaviour["schedule"] = _summaries(
        {"rates": torch.from_numpy(sample_schedule(Plan.of(config)))}
    )
    return behaviour


def sample_schedule(plan: Plan) -> NDArray[np.float64]:
    steps = np.unique(np.linspace(1, plan.steps, min(plan.steps, MOST_STEPS)).round())
    return np.array([plan.lr_factor(int(step)) for step in steps])


def rounding_signature() -> str:
    values = fixed_ids(64, 512, 999) / 999
    results = [(v @ v.T).float().softmax(0) for v in (values, values.bfloat16())]
    content = torch.__version__.encode() + torch.stack(results).numpy().tobytes()
    return hashlib.sha256(content).hexdigest()[:12]


def _passes(model: GPT) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    length = min(model.config.context_length, LONGEST)
    batch = fixed_ids(2, length + 1, model.config.vocab_size)
    short = batch[:, : TRAINING_LENGTH + 1]
    with keeping_buffers(model.train()), seeded("behaviour"), torch.enable_grad():
        loss, _ = Objective(model)(short, torch.tensor(1 / short[:, 1:].numel()))
        found = gradients(model, loss)
    with measuring(model), torch.no_grad():
        results = {"loss": loss, "logits": model(batch[:1, :-1])}
        for role in roles(model):
            if role.is_embedding and role.parameter.is_floating_point():
                role.parameter.mul_(FAINT_EMBEDDINGS)
        results["faint"] = model(short[:, :-1])
    return results, found


def feed_gradients(updater: Updater, step: int, lr_factor: float = 1.0) -> None:
    """A step on made-up gradients. Real ones would carry the model's rounding into Adam's signs."""
    with seeded("gradients", step):
        for tensor in updater.trained:
            tensor.grad = GRADIENT_SIZES[step % len(GRADIENT_SIZES)] * torch.randn_like(tensor)
        updater.step(lr_factor)


def small_weights(model: GPT) -> dict[str, Tensor]:
    """Set them so that a small update is not lost in rounding. Returns a copy."""
    trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    with seeded("small weights"):
        return {name: tensor.normal_(std=0.05).clone() for name, tensor in trained.items()}


def _updates(model: GPT, config: TrainConfig) -> dict[str, Tensor]:
    before = small_weights(model)
    updater = Updater(model, config.model_copy(update={"seed": 0}), ALONE)
    for step in range(len(GRADIENT_SIZES)):
        feed_gradients(updater, step, 1 - step / 10)
    return {name: updater.parameters[name].detach() - start for name, start in before.items()}


def _summaries(tensors: Mapping[str, Tensor]) -> Summaries:
    """The same tensor of every block makes one."""
    alike = defaultdict(list)
    for name, tensor in tensors.items():
        alike[re.sub(r"\.\d+(?=\.)", ".*", name)].append(tensor.detach().double().flatten())
    # Without infinities, which a mask may hold.
    joined = {name: torch.cat(parts).nan_to_num(0, 1, -1) for name, parts in alike.items()}
    longest = max(map(len, joined.values()))
    directions = fixed_ids(longest, PROJECTIONS, 2).double().mul_(2).sub_(1)
    return {
        name: [float(f"{v:.9g}") for v in (values.norm(), *values @ directions[: len(values)])]
        for name, values in joined.items()
    }
