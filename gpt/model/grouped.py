"""Linear layers of one shape, each applied to its own stretch of the rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

ROUND_ROWS = 32


class GroupedLinear(nn.Linear):
    """The layers lie one above the other in `weight`, so inits see an ordinary linear layer."""

    def __init__(self, groups: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, groups * outputs, bias)
        self.groups, self.stacked = groups, {"weight": groups}

    def forward(self, rows: Tensor, owners: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        """`rows` are sorted by their `owners`. Group g's stop at `ends[g]`, from `group_ends`."""
        weight = self.weight.to(rows.dtype).unflatten(0, (self.groups, -1))
        bias = None if self.bias is None else self.bias.to(rows.dtype).view(self.groups, -1)
        return _GroupedLinear.apply(rows, weight, bias, owners, ends)


def group_ends(counts: Tensor, dtype: torch.dtype, *widths: int) -> Tensor:
    """They stay on a GPU that has a grouped kernel. Any other's host has to wait for them, once.

    torch's grouped product would wait in each of a layer's six products there. A B200 has a kernel,
    but it gives a group without rows a wrong gradient (pytorch issue 172439).
    """
    ends = counts.cumsum(0, dtype=torch.int32)
    has_kernel = ends.is_cuda and torch.cuda.get_device_properties(ends.device).major == 9
    suits_it = dtype == torch.bfloat16 and not any(width % 8 for width in widths)
    return ends if has_kernel and suits_it else ends.cpu()


def _stretches(ends: Tensor, rows: Tensor) -> Iterator[tuple[int, slice]]:
    """Each group's rows, with its number.

    oneDNN prepares a kernel for each size that it meets, and a router makes ever new ones. A group
    is then cut in two, whose sizes recur.
    """
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    is_onednn = rows.is_cpu and (rows.itemsize == 2 or products.fp32_precision == "bf16")
    stops = [*ends.tolist()[:-1], len(rows)]
    for group, (start, stop) in enumerate(zip([0, *stops], stops)):
        middle = stop - (stop - start) % ROUND_ROWS if is_onednn else stop
        yield from ((group, slice(a, b)) for a, b in ((start, middle), (middle, stop)) if a < b)


def _products(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """(N, I) and (G, I, O) to (N, O)."""
    if not ends.is_cpu:
        return torch._grouped_mm(rows, matrices, ends)
    result = rows.new_empty(len(rows), matrices.size(2))
    for group, stretch in _stretches(ends, rows):
        torch.mm(rows[stretch], matrices[group], out=result[stretch])
    return result


def _outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """(N, O) and (N, I) to (G, O, I). A group without rows gets zeros."""
    if not ends.is_cpu:
        return torch._grouped_mm(left.T, right, ends)
    result = left.new_zeros(len(ends), left.size(1), right.size(1))
    for group, stretch in _stretches(ends, left):
        result[group].addmm_(left[stretch].T, right[stretch])
    return result


# To torch.compile these are opaque, so the sizes of the groups never enter its graph.
_products_operator = torch.library.custom_op("gptlab::products", _products, mutates_args=())
_outer_operator = torch.library.custom_op("gptlab::outer", _outer_products, mutates_args=())
_products_operator.register_fake(lambda rows, m, _: rows.new_empty(len(rows), m.size(2)))
_outer_operator.register_fake(lambda a, b, ends: a.new_empty(len(ends), a.size(1), b.size(1)))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, owners: Tensor, ends: Tensor
    ) -> Tensor:
        products = _products_operator if torch.compiler.is_compiling() else _products
        ctx.save_for_backward(rows, weight, owners, ends)
        result = products(rows, weight.mT, ends)
        if bias is None:
            return result
        if torch.compiler.is_compiling():  # which fuses the lookup with what follows
            return result + bias[owners]
        return result.addmm_(_one_hot(owners, bias), bias)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        is_compiling = torch.compiler.is_compiling()
        products = _products_operator if is_compiling else _products
        outer_products = _outer_operator if is_compiling else _outer_products
        (rows, weight, owners, ends), d_result = ctx.saved_tensors, d_result.contiguous()
        d_bias = _one_hot(owners, weight).T @ d_result if ctx.needs_input_grad[2] else None
        d_rows, d_weight = products(d_result, weight, ends), outer_products(d_result, rows, ends)
        return d_rows, d_weight, d_bias, None, None


def _one_hot(owners: Tensor, like: Tensor) -> Tensor:
    return (owners[:, None] == torch.arange(len(like), device=like.device)).to(like.dtype)
