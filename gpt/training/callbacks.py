"""What the training loop calls on its way: the hooks, the watch for divergence, and probes."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpt.data.batches import Batch, BatchReader
from gpt.data.dataset import HeldOut
from gpt.model.objective import Objective
from gpt.model.passes import gradients, measuring, without_reentry
from gpt.model.transformer import GPT
from gpt.records.divergence import DivergenceWatch
from gpt.records.metrics import LayerProbe, StepMetrics
from gpt.records.report import RunReport

if TYPE_CHECKING:
    from gpt.training.trainer import Trainer

PROBE_TOKENS = 2048


class Callback:
    """Every hook does nothing here. `Trainer.fit` shows when each is called.

    A callback that asks for a sync or a stop has to be on every rank, and ask alike on all.
    """

    def next_sync_step(self, step: int) -> int | None:
        """The next step after `step` at which this callback needs a sync, if any."""
        return None

    def after_step(self, trainer: "Trainer", step: int) -> None:
        """The step is queued on the device. Reading a tensor here would make the host wait."""

    def after_sync(self, trainer: "Trainer", metrics: list[StepMetrics]) -> None:
        """`metrics` are those of the steps since the last sync. A callback may add to them."""

    def during_evaluation(self, name: str, step: int, fraction_done: float) -> None: ...

    def after_validation(self, loss: float) -> None: ...

    def log(self, metrics: list[StepMetrics]) -> None:
        """The same metrics, now complete."""

    def should_stop(self) -> bool:
        return False

    def after_run(self, report: RunReport) -> None: ...

    def state_dict(self) -> dict[str, Tensor]:
        """Checkpoints save rank 0's. A callback that has state needs `load_state_dict` too."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no load_state_dict")


class Divergence(Callback):
    """Stops a run that has blown up. Its state follows from the metrics, so none is saved."""

    def __init__(self, watch: DivergenceWatch, validation: HeldOut | None) -> None:
        self.watch = watch
        self.validation = validation

    def next_sync_step(self, step: int) -> int:
        """The verdict has to fall on a sync's last step, which the compile check can repeat."""
        return step + (1 if self.watch.bad_steps else self.watch.patience)

    def after_sync(self, trainer: "Trainer", metrics: list[StepMetrics]) -> None:
        for step in metrics:
            self.watch.observe(step)
        # A high loss may come from harder text. A good validation loss then lifts the verdict.
        if self.watch.diverged_at and self.watch.may_be_the_text and self.validation:
            trainer.validate(self.validation)
            if metrics[-1].val_loss is None:  # a signal cut that short, so the verdict waits
                self.watch.diverged_at = None

    def after_validation(self, loss: float) -> None:
        self.watch.observe_validation(loss)

    def should_stop(self) -> bool:
        return self.watch.diverged_at is not None


class Probes(Callback):
    """Measures each block's output and gradient, in a pass that has no effect on training."""

    def __init__(self, reader: BatchReader, interval: int) -> None:
        self.reader = reader
        self.interval = interval

    def next_sync_step(self, step: int) -> int:
        return next_multiple(step, self.interval)

    def after_sync(self, trainer: "Trainer", metrics: list[StepMetrics]) -> None:
        if trainer.step % self.interval:
            return
        # The same few sequences every time, so that a change in a probe is a change in the model.
        count = max(1, PROBE_TOKENS // trainer.config.model.context_length)
        sequences = self.reader.sequences(0, min(count, trainer.microbatch_size))
        batch = Batch.from_sequences(sequences).uploaded(trainer.device.upload)
        metrics[-1].probes = probe(trainer.model, batch)


def next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval


def probe(model: GPT, batch: Batch) -> list[LayerProbe]:
    """Eagerly, in fp32 and without dropout."""
    outputs: list[Tensor] = []

    def keep_output(block: object, inputs: object, output: Tensor) -> None:
        outputs.append(output.clone())

    hooks = [block.register_forward_hook(keep_output) for block in model.blocks]
    scale = torch.full((), 1 / batch.target_count, device=model.device)
    with measuring(model), without_reentry():
        loss, _ = Objective(model)(batch, scale)
        by_name = gradients(model, loss)
    for hook in hooks:
        hook.remove()

    probes = []
    for number, output in enumerate(outputs):
        x = output.detach().cpu().double()  # an exploding stream overflows fp32 when squared
        squares = x.square().mean(-1)
        own = [tensor for name, tensor in by_name.items() if name.startswith(f"blocks.{number}.")]
        probes.append(
            LayerProbe(
                rms=squares.mean().sqrt().item(),
                mean_over_rms=(x.mean(-1).abs() / squares.sqrt()).mean().item(),
                grad_norm=torch.nn.utils.get_total_norm(own).item(),
            )
        )
    return probes
