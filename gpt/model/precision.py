"""Casts between the half precision of the matmuls and the precision of the residual stream."""

import torch
from torch import Tensor, nn

from gpt.model.registry import kind_of


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """The cache of cast weights is off: inside another autocast, it would outlive an update."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def is_autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The type in which a matmul with `x` would be computed."""
    return torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else x.dtype


def for_matmul(x: Tensor) -> Tensor:
    """Make the cast now that autocast would make inside the next linear layer.

    DDP splits a compiled graph just before such a layer, and would store its input in fp32.
    """
    return x.to(matmul_dtype(x))


def upcast(x: Tensor) -> Tensor:
    """Cast to fp32 under autocast."""
    return x.float() if is_autocasting(x) else x


def downcast_to_bf16(x: Tensor) -> Tensor:
    """Cast to bf16 if the matmuls use it. Never to fp16, which a residual stream can overflow."""
    return x.bfloat16() if matmul_dtype(x) == torch.bfloat16 else x


def keep_norms_in_fp32(model: nn.Module) -> None:
    """For a bf16 residual stream: cast each norm's input to fp32, and its output back."""
    for module in model.modules():
        if kind_of(module) == "norm":
            module.register_forward_pre_hook(lambda _, inputs: upcast(inputs[0]))
            module.register_forward_hook(lambda _, __, output: downcast_to_bf16(output))
