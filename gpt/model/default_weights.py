"""Tell which weights still have the values that PyTorch gave them. Those follow `model.init`.

A part can change its weights in too many ways to watch for. So each layer records checksums of its
default values when it is made, and we compare them once the model is complete.
"""

import inspect
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from gpt.model.roles import Role
from gpt.model.transformer import GPT

LAYERS = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)


def record_defaults(make_model: Callable[[], GPT]) -> GPT:
    """Call `make_model`, and have each of the new layers record its default values."""
    with register_module_parameter_registration_hook(_wrap_reset_parameters):
        model = make_model()
    for module in model.modules():
        vars(module).pop("reset_parameters", None)
    return model


def has_default_values(role: Role) -> bool:
    defaults = vars(role.layer).get("_gptlab_defaults", {})
    return defaults.get(role.attribute) == _checksum(role.parameter)


def _wrap_reset_parameters(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """A layer registers its parameters first, and then calls `reset_parameters` to fill them."""
    for base in LAYERS:
        if isinstance(module, base):
            vars(module)["reset_parameters"] = partial(_reset_and_record, module, base)


def _reset_and_record(layer: Any, base: Any, *arguments: Any, **options: Any) -> None:
    reset = type(layer).reset_parameters
    if reset is base.reset_parameters:
        reset(layer)
        _record(layer)
        return
    if "reset_parameters" in inspect.unwrap(reset).__code__.co_names:
        # A subclass calls PyTorch's method and may then change the values. Draw them ahead of it.
        with torch.random.fork_rng(devices=[]):
            base.reset_parameters(layer)
        _record(layer)
    reset(layer, *arguments, **options)


def _record(layer: nn.Module) -> None:
    parameters = layer.named_parameters(recurse=False)
    vars(layer)["_gptlab_defaults"] = {name: _checksum(tensor) for name, tensor in parameters}


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().flatten().view(torch.uint8).numpy().data)
