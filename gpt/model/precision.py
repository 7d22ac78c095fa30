"""Moving between the precision of the matrix products and that of the residual stream."""

import torch
from torch import Tensor


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Without the cache of cast weights, which inside another autocast would outlive an update."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def matmul_dtype(x: Tensor) -> torch.dtype:
    """What a matrix product with `x` would be computed in."""
    return torch.get_autocast_dtype(x.device.type) if is_mixed(x) else x.dtype


def is_mixed(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def for_matmul(x: Tensor) -> Tensor:
    """The cast that autocast would make inside a linear layer.

    DDP cuts a compiled graph just before such a layer, and its input would cross the cut in fp32.
    """
    return x.to(matmul_dtype(x))


def widened(x: Tensor) -> Tensor:
    return x.float() if is_mixed(x) else x


def narrowed_to_bf16(x: Tensor) -> Tensor:
    """Never to fp16, whose range a residual stream can outgrow."""
    return x.bfloat16() if matmul_dtype(x) == torch.bfloat16 else x
