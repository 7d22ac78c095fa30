"""Start runs of tiny.yaml, and read their folders as a user's script would."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from gpt.config.loading import read_settings
from gpt.training.spec import resolve
from support.processes import gptlab, wait_until


def resolved(name, *overrides):
    """A config with its parts bound, and so with their options read."""
    return resolve(read_settings(name, overrides)).config


def sets(settings):
    """{"train__seed": 1} as --set train.seed=1"""
    pairs = (f"{key.replace('__', '.')}={value}" for key, value in settings.items())
    return [word for pair in pairs for word in ("--set", pair)]


def train_args(run, *options, **settings):
    return ["train", "tiny.yaml", "datasets", "--run-dir", run, *options, *sets(settings)]


def train(run, *options, **settings):
    return gptlab(*train_args(run, *options, **settings))


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def report(run):
    return strict_json(Path(run, "report.json").read_text())


def metrics(run, key):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [strict_json(line).get(key) for line in lines]


def weights(run):
    return Path(run, "checkpoints/latest/model.safetensors").read_bytes()


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def snapshot(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def wait_for_step(run, step):
    path = Path(run, "metrics.jsonl")
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= step)


def assert_same_run(run, other):
    assert weights(run) == weights(other)
    for key in ("step", "loss", "grad_norm", "learning_rate"):
        assert metrics(run, key) == metrics(other, key)
    assert report(run)["test_loss"] == report(other)["test_loss"]


def assert_close_runs(run, other, tolerance=2e-5):
    assert metrics(run, "loss") == pytest.approx(metrics(other, "loss"), abs=tolerance)
    assert metrics(run, "grad_norm") == pytest.approx(metrics(other, "grad_norm"), 10 * tolerance)
    assert report(run)["test_loss"] == pytest.approx(report(other)["test_loss"], abs=tolerance)


def write_dataset(name, train, validation):
    """Bare token files, as another program would write them. Returns the setting for them."""
    Path("datasets", name).mkdir(parents=True)
    for part, tokens in (("train", train), ("validation", validation)):
        save_file({"tokens": np.asarray(tokens, np.uint16)}, f"datasets/{name}/{part}.safetensors")
    return {"data__dataset": name}
