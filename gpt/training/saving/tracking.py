"""Show a run's progress. Ranks other than 0 get a Tracker that does nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from gpt import console
from gpt.config import Config
from gpt.model.size import flops_per_token
from gpt.records.metrics import StepMetrics
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.training.devices.world import World
from gpt.training.plan import Plan
from gpt.training.saving.wandb_tracker import WandbTracker


class Tracker:
    def log(self, steps: list[StepMetrics]) -> None: ...

    def evaluating(self, what: str, step: int, done: float) -> None: ...

    def finish(self, report: RunReport) -> None: ...


@dataclass
class LeadTracker(Tracker):
    plan: Plan
    world: World
    show: console.Progress
    wandb: WandbTracker | None

    def log(self, steps: list[StepMetrics]) -> None:
        if self.wandb:
            self.wandb.log(steps)
        last = steps[-1]
        left = (self.plan.steps - last.step) * last.seconds / last.step
        flops = last.tokens_per_second * flops_per_token(self.plan.model)
        mfu = self.world.device.mfu(flops / self.world.size)
        parts = [
            f"step {last.step:,}/{self.plan.steps:,}",
            f"loss {last.loss:.4f}",
            f"{last.tokens_per_second:,.0f} tokens/s",
            *([f"MFU {mfu:.0%}"] if mfu else []),
            f"{console.duration(left)} left",
        ]
        self.show(last.step, "  ".join(parts))
        if last.val_loss is not None:
            console.say(f"step {last.step:,}  validation loss {last.val_loss:.4f}")

    def evaluating(self, what: str, step: int, done: float) -> None:
        if done:
            self.show(step, f"step {step:,}/{self.plan.steps:,}  measuring {what} loss: {done:.0%}")

    def finish(self, report: RunReport) -> None:
        if self.wandb:
            self.wandb.finish(report)


@contextmanager
def track(
    config: Config, world: World, folder: RunFolder, run_id: str, history: list[StepMetrics]
) -> Iterator[Tracker]:
    if world.rank > 0:
        yield Tracker()
        return
    plan, wandb = Plan.of(config), None
    with ExitStack() as stack:
        if config.wandb.project:
            wandb = stack.enter_context(closing(WandbTracker(config, folder.path, run_id, history)))
        show = stack.enter_context(console.progress(plan.steps))
        yield LeadTracker(plan, world, show, wandb)
