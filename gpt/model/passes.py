"""Passes through a model that are no training steps, and so must leave no trace in it."""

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
    """The same with every version of every library: numpy has frozen this generator."""
    return torch.from_numpy(np.random.RandomState(seed).randint(vocabulary, size=(rows, length)))


def gradients(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """Of the parameters that are trained. No .grad is filled, so no optimizer or DDP notices."""
    trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    if not loss.requires_grad:
        return {name: torch.zeros_like(tensor) for name, tensor in trained.items()}
    found = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, found))


@contextmanager
def without_reentry() -> Iterator[None]:
    """Run reentrant activation checkpointing as the other kind, which gives the same gradients.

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
        del CheckpointFunction.apply  # which uncovers the one that it inherits


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that a checkpoint holds. The others can only be caches."""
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
    products, was_training = torch.backends.cuda.matmul, model.training
    has_tf32 = model.device.type == "cuda" and products.allow_tf32
    try:
        if has_tf32:
            products.allow_tf32 = False
        with keeping_buffers(model.eval()), seeded("measuring", device=model.device):
            yield
    finally:
        model.train(was_training)
        if has_tf32:
            products.allow_tf32 = True


def add_noise(model: nn.Module, share: float, seed: int) -> None:
    """Of this share of each parameter's size. Zeros count as 0.1."""
    weights = [p.detach() for p in model.parameters() if p.is_floating_point()]
    rng = torch.Generator(weights[0].device).manual_seed(seed)
    for weight in weights:
        size = weight.square().mean().sqrt()
        noise = torch.empty_like(weight).normal_(std=share, generator=rng)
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
def with_noise(model: nn.Module, share: float, seed: int) -> Iterator[None]:
    with keeping_weights(model):
        add_noise(model, share, seed)
        yield
