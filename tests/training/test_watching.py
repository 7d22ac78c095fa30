"""A run in progress: its report, its charts and its TensorBoard events."""

import signal
from pathlib import Path

import pytest
from support.processes import Forked, gptlab, wait_until
from support.runs import assert_same_run, metrics, report, train, train_args
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gpt.training.loggers import live_page


@pytest.mark.charts
@pytest.mark.slow
def test_a_run_in_progress_has_a_report_with_charts():
    run = Forked(*train_args("run", train__tokens=1e9, data__max_epochs=1e6))
    wait_until(Path("run/report.md").exists)
    assert all(word in Path("run/report.md").read_text() for word in ("running", "](loss.png)"))
    assert Path("run/loss.png").exists()
    assert "running, step" in gptlab("report", "run").ok().out
    run.signal(signal.SIGKILL)
    run.wait()
    assert not Path("run/report.json").exists()
    assert f"cut off, step {len(metrics('run', 'step')):,} of" in gptlab("report", "run").ok().out


def test_tensorboard_has_each_step_once_after_a_resume():
    train("run", "--stop-after", 15).ok()
    assert len(EventAccumulator("run").Reload().Scalars("loss")) == 15
    Path("run/checkpoints/step-00000015/model.safetensors").unlink()  # back behind the log
    train("run").ok()
    events = EventAccumulator("run", purge_orphaned_data=False).Reload()
    assert [point.step for point in events.Scalars("loss")] == list(range(1, 21))
    assert [p.value for p in events.Scalars("loss")] == pytest.approx(metrics("run", "loss"))
    assert [point.step for point in events.Scalars("val_loss")] == [10, 20]
    assert events.Scalars("test_loss")[0].value == pytest.approx(report("run")["test_loss"])


def test_a_failure_to_show_a_run_does_not_stop_or_change_it(monkeypatch):
    train("plain").ok()
    monkeypatch.setattr(live_page, "LEAST_PAUSE_SECONDS", 0)
    monkeypatch.setattr("gpt.records.report.RunReport.as_of", lambda *_: 1 / 0)
    monkeypatch.setattr("gpt.training.loggers.event_file._event", lambda *_: 1 / 0)
    assert train("run").ok().err.count("Training goes on") == 2
    assert_same_run("run", "plain")
