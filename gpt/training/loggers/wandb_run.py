"""Send a run to Weights & Biases. Nothing that goes wrong here may hold up or end the run."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from gpt.config import Config
from gpt.console import say
from gpt.errors import first_line
from gpt.records.metrics import StepMetrics
from gpt.records.report import RunReport
from gpt.training.callbacks import Callback

CONNECT_SECONDS, FINISH_SECONDS = 10, 10


class WandbLogger(Callback):
    """Every call to wandb happens in order on one thread, which training never waits for."""

    def __init__(
        self, config: Config, folder: Path, run_id: str, history: list[StepMetrics]
    ) -> None:
        self.config, self.folder, self.run_id = config, folder, run_id
        self.run: Any = None
        self.jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._work, args=(list(history),), daemon=True)
        self.thread.start()

    def log(self, metrics: list[StepMetrics]) -> None:
        self.jobs.put(lambda: self._send(metrics))

    def after_run(self, report: RunReport) -> None:
        self.jobs.put(
            lambda: self.run.summary.update(report.model_dump(exclude={"config", "code"}))
        )

    def close(self) -> None:
        self.jobs.put(None)
        self.thread.join(3 * CONNECT_SECONDS + FINISH_SECONDS)

    def _work(self, history: list[StepMetrics]) -> None:
        try:
            self.run = self._start()
            # wandb drops points whose own `step=` goes backwards, as it does after a crash.
            self.run.define_metric("*", step_metric="step")
            # Whatever an earlier launch did not get to the server is sent now.
            self._send(history[self.run.summary.get("step", 0) :])
            for job in iter(self.jobs.get, None):
                job()
            self.run.finish()
        except Exception as error:
            say(f"wandb failed ({first_line(error)}). Training goes on; see metrics.jsonl.")

    def _send(self, steps: list[StepMetrics]) -> None:
        for metrics in steps:
            self.run.log(metrics.model_dump(exclude_none=True, exclude={"probes"}))

    def _start(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        def start(mode: Any, run_id: str | None = self.run_id) -> Any:
            return wandb.init(
                project=self.config.wandb.project,
                entity=self.config.wandb.entity,
                id=run_id,
                name=self.config.wandb.name or self.folder.resolve().name,
                group=self.config.wandb.group,
                job_type=self.config.wandb.job_type,
                dir=self.folder,
                config=self.config.model_dump(),
                mode=mode,
                resume="allow" if mode == "online" else None,
                reinit="create_new",  # a caller in Python may have a run of its own
                settings=wandb.Settings(
                    console="off",
                    silent=True,
                    init_timeout=CONNECT_SECONDS,
                    finish_timeout=FINISH_SECONDS,
                ),
            )

        mode = wandb.setup().settings.mode
        if mode != "online":
            return start(mode)
        callers = wandb.setup().most_recent_active_run
        obstacle = "is offline in your own run" if callers else "has no key"
        offline_id: str | None = self.run_id
        try:
            if callers:  # wandb refuses to log in while a run is open
                has_key = callers.settings.mode in ("online", "shared")
            else:
                has_key = wandb.login(prompt=False, verify=False)
            if has_key:
                run = start("online")
                say(f"wandb: {run.url}")
                return run
        except Exception as error:
            obstacle = f"cannot connect ({first_line(error)})"
            # The failed attempt holds the run's id until a teardown, which finishes every run.
            if wandb.setup().most_recent_active_run:
                offline_id = None
            else:
                wandb.teardown()
        say(f"wandb {obstacle}, so it records offline in {self.folder / 'wandb'}.")
        return start("offline", offline_id)
