"""Make a model from its config."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model import feed_forward, inits, mixture, positions  # noqa: F401 (they register parts)
from gpt.model.registry import instantiate
from gpt.model.roles import Role, roles
from gpt.model.seeding import derive_seed, reseed, seeded
from gpt.model.transformer import GPT

# The layers that follow `model.init`, unless their part has set their values.
LAYERS = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)

Init = Callable[[Tensor, Role], None]


def construct(config: ModelConfig, seed: int) -> GPT:
    """A model as its parts' constructors leave it, on the CPU."""
    model = GPT(config, seed)
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_complex():
            raise UserError(
                f"{name} cannot be trained and saved, as it is lazy, complex or no tensor. Make it "
                "a tensor of real numbers, with its shape given in the constructor."
            )
    for parameter in model.parameters():
        # Fused kernels expect each to lie alone and in order, which a slice or a transpose doesn't.
        if not parameter.is_contiguous() or parameter.untyped_storage().nbytes() > parameter.nbytes:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    if config.tie_weights:
        table = getattr(model.token_embedding, "weight", None)
        if table is None or table.shape != (config.vocab_size, config.emb_dim):
            raise UserError(
                f"model.tie_weights needs an embedding whose `weight` has a row for each token, "
                f"and {config.embedding} has none. Set it to false."
            )
    return model


def empty_model(config: ModelConfig) -> GPT:
    """A model with shapes but no storage. Only our own parts are sure to allow that."""
    with torch.device("meta"):
        return GPT(config)


@torch.no_grad()
def build_model(config: ModelConfig, seed: int) -> GPT:
    """A new model on the CPU.

    Each parameter has its own generator, keyed by its name, so swapping or adding a module leaves
    every other initial weight alone.
    """
    with _noting_defaults():
        model = construct(config, seed)
    with seeded(seed, "init"):
        init = instantiate("init", config.init, config)
        found = roles(model)
        for role in found:
            defaults = vars(role.layer).get("_gptlab_defaults", {})
            if defaults.get(role.name.rpartition(".")[2]) == _checksum(role.parameter):
                others = [r.parameter for r in found if r.name == role.name and r is not role]
                reseed(seed, role.name)
                _initialize(role, init, config.zero_init, *others)

        for scale in model.embedding_scale.parameters():
            # DyT's √d is meant for embeddings of deviation 0.02, and would saturate larger ones.
            table = model.token_embedding(torch.arange(config.vocab_size)[:, None])
            deviation = getattr(init, "embedding_deviation", None) or table.std().item()
            scale.fill_(math.sqrt(config.emb_dim) * 0.02 / deviation)
    return model


def follows_init(role: Role) -> bool:
    """Whether `build_model` has filled it, as its part had left it at PyTorch's default."""
    return role.name in vars(role.layer).get("_gptlab_filled", ())


def _initialize(role: Role, init: Init, zero_init: bool, lengths: Tensor | None = None) -> None:
    """Under `weight_norm`, the role's parameter is a direction, and `lengths` go with it."""
    tensor, layer, attribute = role.parameter, role.layer, role.name.rpartition(".")[2]
    default = tensor.clone() if lengths is not None else None
    init(tensor, role)
    if zero_init and role.is_output:
        tensor.zero_()
    if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
        tensor[layer.padding_idx] = 0
    vars(layer).setdefault("_gptlab_filled", []).append(role.name)

    if lengths is not None and default is not None:
        wanted = tensor.square().sum_to_size(lengths.shape).sqrt()
        is_default = torch.allclose(lengths, default.square().sum_to_size(lengths.shape).sqrt())
        lengths.copy_(wanted if is_default else lengths * (wanted > 0))
        tensor.copy_(torch.where(wanted > 0, tensor, default))  # zero has no direction
    if parametrize.is_parametrized(layer, attribute) and getattr(layer, attribute).isnan().any():
        raise UserError(
            f"{role.name} is not a number when it starts as model.init and model.zero_init say. "
            "Set its values in the constructor."
        )


@contextmanager
def _noting_defaults() -> Iterator[None]:
    """Layers note what PyTorch drew for them. A part can change that in too many ways to watch."""

    def noting(reset: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
        def reset_and_note(layer: nn.Module) -> None:
            reset(layer)
            vars(layer)["_gptlab_defaults"] = {
                name: _checksum(p) for name, p in layer.named_parameters(recurse=False)
            }

        return reset_and_note

    with ExitStack() as stack:
        for kind in LAYERS:
            noted = noting(vars(kind)["reset_parameters"])
            stack.enter_context(mock.patch.object(kind, "reset_parameters", noted))
        yield


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().flatten().view(torch.uint8).numpy().data)


@torch.no_grad()
def nudge(model: GPT, seed: int) -> GPT:
    """Move each weight up or down by one unit in the last place. Zeros would turn denormal."""
    for name, tensor in model.named_parameters():
        if tensor.is_floating_point():
            rng = torch.Generator().manual_seed(derive_seed(seed, name, "nudge"))
            away = torch.randint(2, tensor.shape, generator=rng)
            tensor.copy_(tensor.nextafter(tensor * 2 * away))
    return model
