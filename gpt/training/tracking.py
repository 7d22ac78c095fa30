"""Show a run's progress. Ranks other than 0 get a Tracker that does nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpt import console
from gpt.config import Config
from gpt.model.build import flops_per_token
from gpt.records.metrics import StepMetrics
from gpt.records.report import RunReport
from gpt.training.plan import Plan
from gpt.training.world import World


class Tracker:
    def log(self, steps: list[StepMetrics]) -> None: ...

    def evaluating(self, what: str, step: int, done: float) -> None: ...

    def finish(self, report: RunReport) -> None: ...


class ConsoleTracker(Tracker):
    def __init__(self, config: Config, plan: Plan, world: World, show: console.Progress) -> None:
        self.plan, self.world, self.show = plan, world, show
        self.flops_per_token = flops_per_token(config.model)

    def log(self, steps: list[StepMetrics]) -> None:
        last = steps[-1]
        left = (self.plan.steps - last.step) * last.seconds / last.step
        mfu = self.world.device.mfu(last.tokens_per_second * self.flops_per_token / self.world.size)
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


@contextmanager
def track(config: Config, plan: Plan, world: World) -> Iterator[Tracker]:
    if world.rank > 0:
        yield Tracker()
        return
    with console.progress(plan.steps) as show:
        yield ConsoleTracker(config, plan, world, show)
