"""Make a model from its config, and initialise its weights."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gpt.config import ModelConfig
from gpt.errors import UserError
from gpt.model import feed_forward, inits, mixture, positions  # noqa: F401 (they register parts)
from gpt.model.default_weights import has_default_values, record_defaults
from gpt.model.registry import instantiate
from gpt.model.roles import Role, roles
from gpt.model.seeding import derive_seed, reseed, seeded
from gpt.model.transformer import GPT

Init = Callable[[Tensor, Role], None]


def construct(config: ModelConfig, seed: int) -> GPT:
    """A model on the CPU, with the weights that its constructors set and without `model.init`."""
    model = GPT(config, seed)
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_complex():
            raise UserError(
                f"{name} cannot be trained and saved, as it is lazy, complex or not a tensor. Make "
                "it a tensor of real numbers, with its shape given in the constructor."
            )
    for parameter in model.parameters():
        # Fused kernels need contiguous memory of its own, which a slice or a transpose lacks.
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
    """A model with shapes but no storage. A user's part may not support that."""
    with torch.device("meta"):
        return GPT(config)


@torch.no_grad()
def build_model(config: ModelConfig, seed: int) -> GPT:
    """A new model on the CPU. `model.init` fills each weight that its part has not set itself.

    Each parameter is drawn with a seed made from its name, so swapping or adding a module does not
    change any other initial weight.
    """
    model = record_defaults(lambda: construct(config, seed))
    with seeded(seed, "init"):
        init = instantiate("init", config.init, config)
        all_roles = roles(model)
        for role in all_roles:
            if has_default_values(role):
                # Under weight_norm, a weight is two parameters: a direction and its lengths.
                lengths = [r.parameter for r in all_roles if r.name == role.name and r is not role]
                reseed(seed, role.name)
                _initialize(role, init, config.zero_init, *lengths)

        for scale in model.embedding_scale.parameters():
            # DyT's factor of √d assumes a standard deviation of 0.02. More would saturate its tanh.
            table = model.token_embedding(torch.arange(config.vocab_size)[:, None])
            deviation = getattr(init, "embedding_deviation", None) or table.std().item()
            scale.fill_(math.sqrt(config.emb_dim) * 0.02 / deviation)
    return model


def follows_init(role: Role) -> bool:
    """Whether `build_model` filled this parameter from `model.init`."""
    return role.name in vars(role.layer).get("_gptlab_filled", ())


def _initialize(role: Role, init: Init, zero_init: bool, lengths: Tensor | None = None) -> None:
    tensor, layer = role.parameter, role.layer
    default = tensor.clone() if lengths is not None else None
    init(tensor, role)
    if zero_init and role.is_output:
        tensor.zero_()
    if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
        tensor[layer.padding_idx] = 0
    vars(layer).setdefault("_gptlab_filled", []).append(role.name)

    if lengths is not None and default is not None:
        new_lengths = tensor.square().sum_to_size(lengths.shape).sqrt()
        default_lengths = default.square().sum_to_size(lengths.shape).sqrt()
        is_default = torch.allclose(lengths, default_lengths)
        lengths.copy_(new_lengths if is_default else lengths * (new_lengths > 0))
        tensor.copy_(torch.where(new_lengths > 0, tensor, default))  # zero has no direction

    is_parametrized = parametrize.is_parametrized(layer, role.attribute)
    if is_parametrized and getattr(layer, role.attribute).isnan().any():
        raise UserError(
            f"{role.name} is not a number (NaN) when model.init and model.zero_init initialise it. "
            "Set its values in the constructor."
        )


@torch.no_grad()
def nudge(model: GPT, seed: int) -> GPT:
    """Move each weight to the next float above or below it, at random. Zeros stay zero."""
    for name, tensor in model.named_parameters():
        if tensor.is_floating_point():
            rng = torch.Generator().manual_seed(derive_seed(seed, name, "nudge"))
            away_from_zero = torch.randint(2, tensor.shape, generator=rng)
            tensor.copy_(tensor.nextafter(tensor * 2 * away_from_zero))
    return model
