"""A run's metrics as TensorBoard events."""

import io
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gpt.records.metrics import StepMetrics
from gpt.records.report import RunReport
from gpt.training.callbacks import Callback

NAME = "events.out.tfevents.{}.gptlab"
GROUPS = ("learning_rates", "added_losses", "part_metrics")


class EventFile(Callback):
    """Each launch replaces the earlier one's file, which may have steps that are now done again."""

    def __init__(self, folder: Path, history: list[StepMetrics]) -> None:
        self.path = folder / NAME.format(time.time_ns())  # TensorBoard reads in order of name
        for earlier in folder.glob(NAME.format("*")):
            earlier.unlink()
        # The second event makes a TensorBoard that is already running forget what it has read.
        self._write([{"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}])
        self.log(history)

    def log(self, metrics: list[StepMetrics]) -> None:
        start = time.time() - (metrics[-1].seconds if metrics else 0)
        self._write([_event(m.step, dict(_scalars(m)), start + m.seconds) for m in metrics])

    def after_run(self, report: RunReport) -> None:
        losses = {f"test_losses/{name}": loss for name, loss in report.test_losses.items()}
        losses |= {} if report.test_loss is None else {"test_loss": report.test_loss}
        self._write([_event(report.steps, losses, time.time())] if losses else [])

    def _write(self, events: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = io.BytesIO()
        writer = RecordWriter(records)
        for event in events:
            writer.write(Event(**{"wall_time": time.time(), **event}).SerializeToString())
        with self.path.open("ab") as file:
            file.write(records.getvalue())


def _event(step: int, scalars: Mapping[str, float], when: float) -> dict[str, Any]:
    values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
    return {"step": step, "wall_time": when, "summary": {"value": values}}


def _scalars(metrics: StepMetrics) -> Iterator[tuple[str, float]]:
    for key in ("loss", "val_loss", "grad_norm", "learning_rate", "tokens_per_second"):
        value = getattr(metrics, key)
        if value is not None:
            yield key, value
    for group in GROUPS:
        for name, value in (getattr(metrics, group) or {}).items():
            if not isinstance(value, list):
                yield f"{group}/{name}", value
