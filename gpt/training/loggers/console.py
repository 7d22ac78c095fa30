"""Show a run's progress. Ranks other than 0 get a Tracker that does nothing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from gpt import console
from gpt.config import Config
from gpt.errors import first_line
from gpt.model.size import flops_per_token
from gpt.optim.schedule import Schedule
from gpt.records.metrics import StepMetrics
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.training.devices.world import World
from gpt.training.loggers.event_file import EventFile
from gpt.training.loggers.live_page import LivePage
from gpt.training.loggers.wandb_run import WandbTracker


class Tracker:
    def begin(self, report: RunReport) -> None: ...

    def log(self, steps: list[StepMetrics]) -> None: ...

    def evaluating(self, what: str, step: int, done: float) -> None: ...

    def finish(self, report: RunReport) -> None: ...


@dataclass
class LeadTracker(Tracker):
    plan: Schedule
    world: World
    show: console.Progress
    wandb: WandbTracker | None
    views: list[LivePage | EventFile]

    def begin(self, report: RunReport) -> None:
        self._each(lambda view: view.begin(report))

    def log(self, steps: list[StepMetrics]) -> None:
        self._each(lambda view: view.log(steps))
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
        self._each(lambda view: view.finish(report))
        if self.wandb:
            self.wandb.finish(report)

    def _each(self, update: Callable[[LivePage | EventFile], None]) -> None:
        for view in list(self.views):
            try:
                update(view)
            except Exception as error:  # watching a run is never worth the run
                self.views.remove(view)
                console.say(f"{view.name} failed ({first_line(error)}). Training goes on.")


@contextmanager
def track(
    config: Config, world: World, folder: RunFolder, run_id: str, history: list[StepMetrics]
) -> Iterator[Tracker]:
    if world.rank > 0:
        yield Tracker()
        return
    plan, wandb = Schedule.of(config), None
    with ExitStack() as stack:
        if config.wandb.project:
            wandb = stack.enter_context(closing(WandbTracker(config, folder.path, run_id, history)))
        show = stack.enter_context(console.progress(plan.steps))
        yield LeadTracker(
            plan, world, show, wandb, [LivePage(folder, history), EventFile(folder.path, history)]
        )
