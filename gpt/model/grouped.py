"""Several linear layers of one shape, each applied to its own group of rows, as experts are."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

ROUND_ROWS = 32


class GroupedLinear(nn.Linear):
    """The layers are stacked in one `weight`, so inits see an ordinary linear layer."""

    def __init__(self, groups: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, groups * outputs, bias)
        self.groups = groups
        self.stacked = {"weight": groups}

    def forward(self, rows: Tensor, owners: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        """`owners` has each row's group, in sorted order. Group g's rows stop at `ends[g]`."""
        weight = self.weight.to(rows.dtype).unflatten(0, (self.groups, -1))
        bias = None if self.bias is None else self.bias.to(rows.dtype).view(self.groups, -1)
        return _GroupedLinear.apply(rows, weight, bias, owners, ends)


def group_ends(counts: Tensor, dtype: torch.dtype, *widths: int) -> Tensor:
    """Where each group's rows end: on the GPU if it has a grouped kernel, and otherwise on the CPU.

    The copy to the CPU waits for the GPU once, where PyTorch's fallback would wait in each of a
    layer's six matmuls. The B200's kernel is not used, because it gives an empty group a wrong
    gradient (PyTorch issue 172439).
    """
    ends = counts.cumsum(0, dtype=torch.int32)
    has_kernel = ends.is_cuda and torch.cuda.get_device_properties(ends.device).major == 9
    fits_kernel = dtype == torch.bfloat16 and not any(width % 8 for width in widths)
    return ends if has_kernel and fits_kernel else ends.cpu()


def _row_ranges(ends: Tensor, rows: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each group's number and the range of its rows.

    oneDNN compiles a kernel for every new matrix size, and a router keeps producing new sizes. So
    for oneDNN, a group is split into a multiple of ROUND_ROWS and a remainder, whose sizes repeat.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    is_onednn = rows.is_cpu and (rows.itemsize == 2 or matmul.fp32_precision == "bf16")
    stops = [*ends.tolist()[:-1], len(rows)]
    for group, (start, stop) in enumerate(zip([0, *stops], stops)):
        middle = stop - (stop - start) % ROUND_ROWS if is_onednn else stop
        yield from ((group, slice(a, b)) for a, b in ((start, middle), (middle, stop)) if a < b)


def _products(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """(N, I) and (G, I, O) to (N, O)."""
    if not ends.is_cpu:
        return torch._grouped_mm(rows, matrices, ends)
    result = rows.new_empty(len(rows), matrices.size(2))
    for group, span in _row_ranges(ends, rows):
        torch.mm(rows[span], matrices[group], out=result[span])
    return result


def _outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """(N, O) and (N, I) to (G, O, I). A group without rows gets zeros."""
    if not ends.is_cpu:
        return torch._grouped_mm(left.T, right, ends)
    result = left.new_zeros(len(ends), left.size(1), right.size(1))
    for group, span in _row_ranges(ends, left):
        result[group].addmm_(left[span].T, right[span])
    return result


# torch.compile does not look inside a custom operator, so group sizes never enter its graph.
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
        if torch.compiler.is_compiling():  # the compiler fuses this lookup with the next operation
            return result + bias[owners]
        return result.addmm_(_one_hot(owners, bias), bias)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        is_compiling = torch.compiler.is_compiling()
        products = _products_operator if is_compiling else _products
        outer_products = _outer_operator if is_compiling else _outer_products
        rows, weight, owners, ends = ctx.saved_tensors
        d_result = d_result.contiguous()
        d_bias = _one_hot(owners, weight).T @ d_result if ctx.needs_input_grad[2] else None
        d_rows = products(d_result, weight, ends)
        d_weight = outer_products(d_result, rows, ends)
        return d_rows, d_weight, d_bias, None, None


def _one_hot(owners: Tensor, like: Tensor) -> Tensor:
    return (owners[:, None] == torch.arange(len(like), device=like.device)).to(like.dtype)
