"""The real wandb, offline or pointed at a loopback port where nothing listens."""

import json
import sys
from pathlib import Path

import pytest
from support.processes import Command, Forked, free_port
from support.runs import metrics, report, train, train_args
from support.studies import write


@pytest.fixture
def env(workspace):
    folders = ["HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"]
    nowhere = {"WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}", "WANDB_API_KEY": ""}
    return dict.fromkeys(folders, str(workspace)) | nowhere | {"WANDB_ERROR_REPORTING": "false"}


def records(path):
    """A .wandb file is a log in LevelDB's format: 32 KiB blocks of length-prefixed pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""
        if -at % 32_768 < 7:
            at += -at % 32_768


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_without_a_key_a_resumed_run_records_offline_and_loses_no_point(env):
    first = Forked(*train_args("run", "--stop-after", 15, wandb__project="p"), env=env).wait().ok()
    assert "wandb has no key, so it records offline" in first.err
    Path("run/checkpoints/step-00000015/model.safetensors").unlink()  # back behind the log
    Forked(*train_args("run", wandb__project="p"), env=env).wait().ok()

    logs = [list(records(path)) for path in sorted(Path("run/wandb").glob("offline-*/*.wandb"))]
    first_run, last_run = (next(r.run for r in log if r.HasField("run")) for log in logs)
    assert (first_run.run_id, first_run.project) == (last_run.run_id, "p")
    assert values(last_run.config.update)["train"]["batch_size"] == 8
    points = [values(r.history.item) for r in logs[1] if r.HasField("history")]
    assert [(p["step"], p["loss"]) for p in points] == list(enumerate(metrics("run", "loss"), 1))
    assert "step" in {r.metric.step_metric for r in logs[1] if r.HasField("metric")}
    summary = values(item for r in logs[1] for item in r.summary.update)
    assert summary["test_loss"] == report("run")["test_loss"]


def be_impatient():
    from gpt.training.loggers import wandb_run

    wandb_run.CONNECT_SECONDS = 2


def test_without_a_network_it_records_offline(env):
    env["WANDB_API_KEY"] = "0" * 40
    result = Forked(*train_args("run", wandb__project="p"), env=env, before=be_impatient).wait()
    assert "cannot connect" in result.ok().err
    assert "wandb failed" not in result.err, result.err
    (log,) = Path("run/wandb").glob("offline-*/*.wandb")
    assert sum(record.HasField("history") for record in records(log)) == 20


def test_it_is_off_by_default_and_never_fails_a_run(env):
    train("quiet").ok()
    assert not Path("quiet/wandb").exists()
    result = Forked(*train_args("run", wandb__project="no/slashes"), env=env).wait().ok()
    assert "wandb failed" in result.err
    assert report("run")["status"] == "completed"


CALLER = """
import gpt, wandb
from gpt.training.loggers import wandb_run

wandb_run.CONNECT_SECONDS = 2
mine = wandb.init(project="mine", mode="offline")
{}
gpt.train("tiny.yaml", "datasets", run_dir="run", overrides=["wandb.project=p"])
assert wandb.run is mine
wandb.log(dict(afterwards=1))
mine.finish()
"""
# Nothing listens on the port, so the caller's run only claims to be online.
SEEMS_ONLINE = "type(mine).settings = wandb.Settings(mode='online')"


@pytest.mark.slow
@pytest.mark.parametrize(("line", "said"), [("", "offline"), (SEEMS_ONLINE, "cannot connect")])
def test_the_callers_own_run_stays_open_and_gets_none_of_ours(line, said, env):
    env["WANDB_API_KEY"] = "0" * 40
    assert said in Command(sys.executable, "-c", CALLER.format(line), env=env).wait().ok().err
    (theirs,), (ours,) = (Path(f).glob("wandb/offline-*/*.wandb") for f in (".", "run"))
    points = [values(r.history.item) for r in records(theirs) if r.HasField("history")]
    assert [point.get("afterwards") for point in points] == [1]
    assert sum(record.HasField("history") for record in records(ours)) == 20


@pytest.mark.slow
def test_a_studys_runs_are_grouped_and_named_by_arm_and_seed(env):
    write("{a: {}}", "[7]", "set: {wandb.project: p}")
    Forked("study", "s", "datasets", env=env).wait().ok()
    (log,) = Path("studies/s/runs/a/seed-7/wandb").glob("offline-*/*.wandb")
    run = next(record.run for record in records(log) if record.HasField("run"))
    assert (run.run_group, run.job_type, run.display_name) == ("s", "a", "a, seed 7")
