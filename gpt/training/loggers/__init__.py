"""Callbacks that show a run's progress. Only rank 0 has them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from gpt import console
from gpt.data.dataset import TokenData
from gpt.errors import first_line
from gpt.records.metrics import StepMetrics
from gpt.records.report import RunReport
from gpt.training.callbacks import Callback
from gpt.training.checkpointing.checkpointer import Checkpointer
from gpt.training.final_report import Tests, make_report
from gpt.training.loggers.event_file import EventFile
from gpt.training.loggers.live_page import LivePage
from gpt.training.loggers.terminal import TerminalLogger
from gpt.training.loggers.wandb_run import WandbLogger
from gpt.training.trainer import Trainer


@contextmanager
def open_loggers(
    trainer: Trainer, data: TokenData, checkpointer: Checkpointer
) -> Iterator[list[Callback]]:
    if trainer.world.rank > 0:
        yield []
        return
    config, folder, history = checkpointer.record.config, checkpointer.folder, trainer.history
    report = make_report(trainer, data, checkpointer, Tests())
    running = report.model_copy(update={"status": "running"})
    loggers: list[Callback] = [
        NonFatal("Refreshing report.md", lambda: LivePage(folder, running, history)),
        NonFatal("Writing TensorBoard's events", lambda: EventFile(folder.path, history)),
    ]
    with ExitStack() as stack:
        if config.wandb.project:
            wandb = WandbLogger(config, folder.path, checkpointer.run_id, history)
            loggers.append(stack.enter_context(closing(wandb)))
        show = stack.enter_context(console.progress(trainer.schedule.steps))
        yield [*loggers, TerminalLogger(trainer.schedule, trainer.world, show)]


class NonFatal(Callback):
    """A logger that is dropped if it fails, because watching a run is never worth the run."""

    def __init__(self, name: str, make_logger: Callable[[], Callback]) -> None:
        self.name = name
        self.logger = Callback()
        with self._dropping_on_failure():
            self.logger = make_logger()

    def log(self, metrics: list[StepMetrics]) -> None:
        with self._dropping_on_failure():
            self.logger.log(metrics)

    def after_run(self, report: RunReport) -> None:
        with self._dropping_on_failure():
            self.logger.after_run(report)

    @contextmanager
    def _dropping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.logger = Callback()
            console.say(f"{self.name} failed ({first_line(error)}). Training goes on.")
