"""One training step: this rank's microbatches, one all-reduce, one update."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gpt.config import Config
from gpt.errors import UserError, first_line
from gpt.model.objective import Objective
from gpt.model.passes import keeping_buffers, without_reentry
from gpt.model.seeding import reseed
from gpt.model.size import has_only_our_parts
from gpt.model.transformer import GPT
from gpt.optim.optimizer import OptimizerWrapper
from gpt.training.devices.microbatch import microbatch_size, rank_share
from gpt.training.devices.world import World

COMPILER_OPTIONS = {
    # torch 2.10 fuses a large norm's two backward sums on a GPU, and is reported to get some wrong.
    "triton.mix_order_reduction": False,
    # Draw the same dropout masks as the eager step, so that the two can be compared.
    "fallback_random": True,
    # Folding runs kernels, which a rehearsal cannot. Without it, that compiles the real graph.
    "joint_graph_constant_folding": False,
}


Scalars = dict[str, Tensor]


class _Reaching(torch.autograd.Function):
    """Passes a loss on, and lets the backward pass visit parameters that it does not depend on.

    DDP would wait for them for ever. This costs no kernel, unlike its own search for them.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        return loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return d_loss, *[None] * (len(ctx.needs_input_grad) - 1)


def _data_parallel(module: nn.Module) -> DistributedDataParallel:
    """Every rank has the same buffers already. The option to leave them alone differs by torch."""
    buffers = [name for name, _ in module.named_buffers(remove_duplicate=False)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, buffers)
    return DistributedDataParallel(module, gradient_as_bucket_view=True)


def without_all_reduce(module: nn.Module) -> AbstractContextManager[None]:
    """It has to cover the forward pass too, as that is where DDP decides."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) else nullcontext()


class Trainer:
    """A model and its optimizer, which are all the state that training has."""

    def __init__(self, model: GPT, config: Config, world: World) -> None:
        self.config, self.world, self.device = config, world, world.device
        self.model = model.to(self.device.target).train()
        self.updater = OptimizerWrapper(model, config.train, world)
        self.microbatch = microbatch_size(config, world.size, self.device)
        share = rank_share(config.train, world.size)
        self.rows = range(world.rank * share, (world.rank + 1) * share)

        self.objective: nn.Module = Objective(model, self.device.dtype, self.device.loss_chunk)
        if self.device.compiled:
            deterministic = torch.are_deterministic_algorithms_enabled()
            options = COMPILER_OPTIONS | {"deterministic": deterministic}
            # On a CPU, tanh is faster by way of exp, which loses bits that only fp32 has.
            options["cpp.use_decompose_tanh"] = self.device.dtype != torch.float32
            # In a notebook, earlier runs' graphs would use up torch's limit on recompiling.
            torch._dynamo.reset_code(Objective.forward.__code__)
            # A user's part may branch on its input, which takes several graphs.
            is_one_graph = has_only_our_parts(config.model)
            self.objective.compile(fullgraph=is_one_graph, dynamic=False, options=options)
        if world.size > 1:
            self.objective = _data_parallel(self.objective)

    def warm_up(self) -> None:
        """A pass that changes no weight, to let DDP settle its buckets.

        DDP regroups gradients after its first pass. That changes the order of their sums, so the
        first step after a resume would otherwise round differently from an unbroken run's.
        """
        if self.world.size > 1:
            shape = (self.microbatch, self.config.model.context_length + 1)
            with keeping_buffers(self.model):
                self._backward(0, torch.zeros(shape, dtype=torch.int64, device=self.device.target))
            self.model.zero_grad()

    def step(self, step: int, batch: Tensor, lr_factor: float) -> Scalars:
        """Train on this rank's rows. Returns `loss`, `grad_norm` and the parts' own scalars.

        They are still on the device.
        """
        scalars = self._backward(step, self.device.upload(batch))
        reseed(self.config.train.seed, step, "update", device=self.device.target)
        return scalars | {"grad_norm": self.updater.step(lr_factor)}

    def microbatch_loss(
        self, objective: nn.Module, step: int, batch: Tensor, first: int, scale: Tensor
    ) -> tuple[Tensor, Scalars]:
        """What `objective` gives for the microbatch that starts at row `first`."""
        reseed(self.config.train.seed, step, self.rows[first], device=self.device.target)
        with self.device.autocast(), without_reentry():
            # A copy is aligned as compiled kernels expect, which a view may not be.
            return objective(batch[first : first + self.microbatch].clone(), scale)

    def _backward(self, step: int, batch: Tensor) -> Scalars:
        loss_scale = self.updater.scaler.current()
        scale = loss_scale / batch[:, 1:].numel()  # DDP then averages over the ranks
        total, logged = torch.zeros_like(scale), defaultdict(list)
        for first in range(0, len(batch), self.microbatch):
            is_last = first + self.microbatch == len(batch)
            with nullcontext() if is_last else without_all_reduce(self.objective):
                loss, scalars = self.microbatch_loss(self.objective, step, batch, first, scale)
                _Reaching.apply(loss, *self.updater.trained).backward()
            total += scalars.pop("loss")
            for name, value in scalars.items():
                logged[name].append(value)
        means = {n: v[0] if len(v) == 1 else torch.stack(v).mean(0) for n, v in logged.items()}
        return {"loss": total / loss_scale, **means}


class OutOfMemoryError(UserError):
    pass


@contextmanager
def explain_failures(
    config: Config, world: World, counts_microbatches: bool = False
) -> Iterator[None]:
    """Turn running out of memory, or a failed compilation, into a message with a remedy."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise UserError(
                f"torch.compile failed ({first_line(error)}). Add --set train.compile=false."
            ) from error
        signs = ("out of memory", "can't allocate memory", "bad_alloc")
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in signs):
            raise
        size = microbatch_size(config, world.size, world.device)
        remedy = f"Try --set train.microbatch_size={size // 2}"
        remedy += ", in a new run." if counts_microbatches else ", which gives the same result."
        if size == 1:
            remedy = "Use a smaller model or context, or a device with more memory."
        raise OutOfMemoryError(
            f"Out of memory with a train.microbatch_size of {size}. {remedy}"
        ) from error
