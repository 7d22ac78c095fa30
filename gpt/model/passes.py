"""Helpers for running a model outside training, as checks do, without changing its state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from gpt.model.seeding import seeded
from gpt.model.transformer import GPT


def fixed_ids(rows: int, length: int, vocabulary: int, seed: int = 0) -> Tensor:
    """Random token ids that never change with a library's version, as RandomState is frozen."""
    return torch.from_numpy(np.random.RandomState(seed).randint(vocabulary, size=(rows, length)))


def gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """The trained parameters' gradients. `.grad` is not set, so optimizers and DDP see nothing."""
    trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    if not loss.requires_grad:
        return {name: torch.zeros_like(tensor) for name, tensor in trained.items()}
    found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, found))


@contextmanager
def without_reentry() -> Iterator[None]:
    """Run activation checkpointing with `use_reentrant=False`, which gives the same gradients.

    The reentrant kind works with neither `gradients` nor DDP's buckets, and drops added losses.
    """

    def apply(function: Callable[..., Any], keeps_generators: bool, *arguments: Any) -> Any:
        return checkpoint(
            function, *arguments, use_reentrant=False, preserve_rng_state=keeps_generators
        )

    CheckpointFunction.apply = apply  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply  # the inherited method applies again


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a checkpoint holds. Any others are only caches."""
    buffers = dict(model.named_buffers())
    saved = model.state_dict(keep_vars=True) if buffers else {}
    return {name: buffer for name, buffer in buffers.items() if name in saved}


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    originals = {name: buffer.clone() for name, buffer in saved_buffers(model).items()}
    yield
    for name, original in originals.items():
        model.get_buffer(name).data.copy_(original)


@contextmanager
def measuring(model: GPT) -> Iterator[None]:
    """In evaluation mode, seeded, and without TF32, so that fp32 is the same on any device."""
    matmul = torch.backends.cuda.matmul
    was_training = model.training
    has_tf32 = model.device.type == "cuda" and matmul.allow_tf32
    try:
        if has_tf32:
            matmul.allow_tf32 = False
        with keeping_buffers(model.eval()), seeded("measuring", device=model.device):
            yield
    finally:
        model.train(was_training)
        if has_tf32:
            matmul.allow_tf32 = True


def add_noise(model: nn.Module, fraction: float, seed: int) -> None:
    """Add noise of this fraction of each parameter's RMS. An RMS of zero counts as 0.1."""
    weights = [p.detach() for p in model.parameters() if p.is_floating_point()]
    rng = torch.Generator(weights[0].device).manual_seed(seed)
    for weight in weights:
        size = weight.square().mean().sqrt()
        noise = torch.empty_like(weight).normal_(std=fraction, generator=rng)
        weight += noise * torch.where(size > 0, size, 0.1)


@contextmanager
def keeping_weights(model: nn.Module) -> Iterator[None]:
    originals = [weight.detach().to("cpu", copy=True) for weight in model.parameters()]
    try:
        yield
    finally:
        for weight, original in zip(model.parameters(), originals):
            weight.detach().copy_(original)


@contextmanager
def with_noise(model: nn.Module, fraction: float, seed: int) -> Iterator[None]:
    with keeping_weights(model):
        add_noise(model, fraction, seed)
        yield
