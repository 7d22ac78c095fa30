"""One training step: this rank's microbatches, one all-reduce, one update."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gpt.config import Config
from gpt.errors import UserError, first_line
from gpt.model.build import derive_seed
from gpt.model.loss import head_loss
from gpt.model.transformer import GPT
from gpt.training.devices.device import Device
from gpt.training.devices.microbatch import microbatch_size, rank_share
from gpt.training.devices.world import World
from gpt.training.optim.optimizer import Optimizer

COMPILER_OPTIONS = {
    # torch 2.10 fuses a large norm's two backward sums on a GPU, and is reported to get some wrong.
    "triton.mix_order_reduction": False,
    # Draw the same dropout masks as the eager step, so that the two can be compared.
    "fallback_random": True,
}


class Objective(nn.Module):
    """The model with its loss, so that both are in the compiled graph and under DDP."""

    def __init__(self, model: GPT, device: Device) -> None:
        super().__init__()
        self.model = model
        self.dtype, self.chunk, self.cap = device.dtype, device.loss_chunk, model.config.logit_cap

    def forward(self, batch: Tensor, scale: Tensor) -> Tensor:
        features = self.model.features(batch[:, :-1]).flatten(0, 1)
        head, targets = self.model.head_weight, batch[:, 1:].flatten()
        return head_loss(features, head, targets, scale, self.dtype, self.chunk, self.cap)


class Trainer:
    """A model and its optimizer, which are all the state that training has."""

    def __init__(self, model: GPT, config: Config, world: World) -> None:
        self.config, self.world, self.device = config, world, world.device
        self.model = model.to(self.device.target).train()
        self.optimizer = Optimizer(model, config.train, world)
        self.microbatch = microbatch_size(config, world.size, self.device)
        share = rank_share(config.train, world.size)
        self.rows = range(world.rank * share, (world.rank + 1) * share)

        self.objective: nn.Module = Objective(model, self.device)
        if self.device.compiled:
            deterministic = torch.are_deterministic_algorithms_enabled()
            options = COMPILER_OPTIONS | {"deterministic": deterministic}
            self.objective.compile(fullgraph=True, dynamic=False, options=options)
        if world.size > 1:
            self.objective = DistributedDataParallel(self.objective, gradient_as_bucket_view=True)

    def warm_up(self) -> None:
        """A pass that changes no weight, to let DDP settle its buckets.

        DDP regroups gradients after its first pass. That changes the order of their sums, so the
        first step after a resume would otherwise round differently from an unbroken run's.
        """
        if self.world.size > 1:
            shape = (self.microbatch, self.config.model.context_length + 1)
            with self.keeping_buffers():
                self._backward(0, torch.zeros(shape, dtype=torch.int64, device=self.device.target))
            self.model.zero_grad()

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        """For a pass that is no step, and so must not move a module's running statistics."""
        originals = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        yield
        for name, buffer in self.model.named_buffers():
            buffer.detach().copy_(originals[name])

    def step(self, step: int, batch: Tensor, lr_factor: float) -> Tensor:
        """Train on this rank's rows. Returns the loss and gradient norm, still on the device."""
        loss = self._backward(step, self.device.upload(batch))
        return torch.stack([loss, self.optimizer.step(lr_factor)])

    def without_all_reduce(self) -> AbstractContextManager[None]:
        """It has to cover the forward pass too, as that is where DDP decides."""
        is_ddp = isinstance(self.objective, DistributedDataParallel)
        return cast(Any, self.objective).no_sync() if is_ddp else nullcontext()

    def microbatch_loss(
        self, objective: nn.Module, step: int, batch: Tensor, first: int, scale: Tensor
    ) -> Tensor:
        """`scale` times the summed loss of the microbatch that starts at row `first`."""
        if self.config.model.drop_rate:  # keyed, so there is no generator state to save
            torch.manual_seed(derive_seed(self.config.train.seed, step, self.rows[first]))
        with self.device.autocast():
            # A copy is aligned as compiled kernels expect, which a view may not be.
            return objective(batch[first : first + self.microbatch].clone(), scale)

    def _backward(self, step: int, batch: Tensor) -> Tensor:
        loss_scale = self.optimizer.scaler.current()
        scale = loss_scale / batch[:, 1:].numel()  # DDP then averages over the ranks
        total = torch.zeros_like(scale)
        for first in range(0, len(batch), self.microbatch):
            is_last = first + self.microbatch == len(batch)
            with nullcontext() if is_last else self.without_all_reduce():
                loss = self.microbatch_loss(self.objective, step, batch, first, scale)
                loss.backward()
            total += loss.detach()
        return total / loss_scale


class OutOfMemoryError(UserError):
    pass


@contextmanager
def explain_failures(config: Config, world: World) -> Iterator[None]:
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
        remedy = f"Try --set train.microbatch_size={size // 2}, which gives the same result."
        if size == 1:
            remedy = "Use a smaller model or context, or a device with more memory."
        raise OutOfMemoryError(
            f"Out of memory with a train.microbatch_size of {size}. {remedy}"
        ) from error
