"""What a pass leaves behind must be the same on every rank, and be in a checkpoint."""

import torch
from torch import Tensor

from gpt.data.batches import Batch
from gpt.errors import UserError
from gpt.model.objective import Objective
from gpt.model.passes import keeping_buffers
from gpt.model.seeding import seeded
from gpt.model.transformer import GPT
from gpt.parts.checks.probing import first_to_differ, is_close, owner_of, probe_logits

COUNTS = (0, 1, 99, 10**4 - 1, 10**4, 10**9 - 1)


def check_weights_stay(model: GPT, ids: Tensor) -> None:
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    weights = {name: tensor.clone() for name, tensor in model.named_parameters()}
    with keeping_buffers(model), seeded("weights"):
        model(ids)
        for name, tensor in model.state_dict().items():
            if shapes.get(name) != tensor.shape:
                raise UserError(
                    f"{owner_of(model, name)} makes or resizes {name} in `forward`, so a "
                    "checkpoint would not fit a new model. Make it in the constructor."
                )
            if name in weights and not _is_same(tensor, weights[name]):
                raise UserError(
                    f"{owner_of(model, name)} changes the parameter {name} in `forward`, which "
                    "would differ by rank. Compute with a changed copy instead."
                )


def check_state(model: GPT, ids: Tensor) -> None:
    is_training, saved = model.training, model.state_dict()

    def state_after(batch: Tensor) -> dict[str, Tensor]:
        with keeping_buffers(model.train(is_training)), seeded("state"):
            model(batch)
            return {name: tensor.clone() for name, tensor in _tensors(model).items()}

    def results() -> Tensor:
        return torch.stack([probe_logits(model.train(mode), ids) for mode in (False, is_training)])

    before = results()
    one, other = state_after(ids), state_after((ids + 1) % model.config.vocab_size)
    is_repeatable = is_close(results(), before)
    # A tensor that is only put aside, for the user to look at, changes no result.
    for name in (name for name in one if name in saved or not is_repeatable):
        if not _is_same(one[name], other[name]):
            raise UserError(
                f"{owner_of(model, name)} keeps running statistics in {name}, which would differ "
                "by rank and by microbatch size. Compute them from each token alone, or learn them."
            )
    if not is_repeatable:
        raise UserError(
            f"{first_to_differ(model, ids, ids, (slice(None),))} gives another result each time, "
            "through state that a checkpoint would not hold. Keep state in a buffer, and draw "
            "from torch's global generator."
        )


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.allclose(other, 0, 0, equal_nan=True)


def _tensors(model: GPT) -> dict[str, Tensor]:
    """The buffers, and the tensors that are plain attributes."""
    return dict(model.named_buffers()) | {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def check_counters(model: GPT, ids: Tensor) -> None:
    """A plain number that moves with every pass may be looked at, but not computed with."""
    batch = torch.cat([ids, ids[:, :1]], 1)

    def loss() -> Tensor:
        with keeping_buffers(model), seeded("counters"):
            return Objective(model)(Batch.from_sequences(batch), torch.ones(()))[0]

    def loss_at(name: str, value: float) -> Tensor | None:
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, value)
        try:
            return loss()
        except Exception:  # it was not meant to get that far
            return None
        finally:
            setattr(model.get_submodule(module), attribute, after[name])

    loss()
    before = _numbers(model)
    wanted, after = loss(), _numbers(model)
    for name in (name for name in after if before.get(name) != after[name]):
        losses = (loss_at(name, type(after[name])(value)) for value in COUNTS)
        if any(found is not None and not torch.equal(found, wanted) for found in losses):
            raise UserError(
                f"{owner_of(model, name)} computes with the counter {name}, which a checkpoint "
                "would not hold. Make it a buffer, with register_buffer."
            )


def _numbers(model: GPT) -> dict[str, float]:
    return {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in (int, float)
    }
