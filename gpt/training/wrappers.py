"""What goes around the model and its loss for speed: torch.compile, and DDP."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gpt.model.objective import Objective
from gpt.model.size import has_only_our_parts

COMPILER_OPTIONS = {
    # torch 2.10 fuses a large norm's two backward sums on a GPU, and is reported to get some wrong.
    "triton.mix_order_reduction": False,
    # Draw the same dropout masks as the eager step, so that the two can be compared.
    "fallback_random": True,
    # Constant folding runs kernels, which the null GPU of our rehearsals cannot do.
    "joint_graph_constant_folding": False,
}


def compile_objective(objective: Objective) -> None:
    options = COMPILER_OPTIONS | {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        # On a CPU, tanh is faster by way of exp. That loses bits, but only ones that bf16 lacks.
        "cpp.use_decompose_tanh": objective.dtype != torch.float32,
    }
    # In a notebook, earlier runs' graphs would use up torch's limit on recompiling.
    torch._dynamo.reset_code(Objective.forward.__code__)
    # A user's part may branch on its input, which takes several graphs.
    is_our_loss = type(objective.loss).__module__ == Objective.__module__
    is_one_graph = is_our_loss and has_only_our_parts(objective.model.config)
    objective.compile(fullgraph=is_one_graph, dynamic=False, options=options)


def data_parallel(module: nn.Module) -> DistributedDataParallel:
    # Every rank has the same buffers already, so DDP need not send them before each pass.
    buffers = [name for name, _ in module.named_buffers(remove_duplicate=False)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, buffers)
    return DistributedDataParallel(module, gradient_as_bucket_view=True)


def without_all_reduce(module: nn.Module) -> AbstractContextManager[None]:
    """It has to cover the forward pass too, because that is where DDP decides."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) else nullcontext()


def backward(loss: Tensor, parameters: list[nn.Parameter]) -> None:
    """`loss.backward()`, but it also visits the parameters that the loss does not depend on.

    DDP would wait for those for ever. Its own search for them costs kernels, and this does not.
    """
    _VisitParameters.apply(loss, *parameters).backward()


class _VisitParameters(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_parameters = [None] * (len(ctx.needs_input_grad) - 1)
        return d_loss, *d_parameters
