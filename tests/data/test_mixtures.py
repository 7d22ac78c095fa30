"""Mixtures of datasets, more test sets, and datasets that hold nothing out."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.batches import batch_at
from support.processes import gptlab, run_ranks
from support.runs import (
    assert_close_runs,
    assert_same_run,
    report,
    strict_json,
    train,
    train_args,
    weights,
    write_dataset,
)
from support.studies import arms, losses, study, write
from support.texts import prepare

from gpt.config import load_config
from gpt.data.mixture import counts
from gpt.data.token_file import TokenFile

MIXED = {"data__dataset": "{tiny: 3, Wiki.v2: 1}"}


@pytest.fixture(autouse=True)
def wiki(workspace):
    write_dataset("Wiki.v2", np.arange(1601) ** 2 % 13, np.arange(5, 4005) ** 2 % 13)


def measured(*args):
    return strict_json(gptlab("eval", *args, "--json").ok().out)


@pytest.mark.parametrize("seed", range(10))
def test_shares_hold_over_any_stretch_and_no_sequence_comes_twice(seed):
    rng = random.Random(seed)
    shares = [rng.choice([0, 1, 7, rng.random()]) for _ in range(rng.randint(1, 4))] + [0.3]
    settings = [f"data.dataset={dict(enumerate(shares))}", "model.context_length=1"]
    config = load_config("tiny", [*settings, "train.batch_size=100"])
    # Each token names its dataset and its place.
    ids = np.arange(50_000, dtype=np.uint16).reshape(5, -1)
    files = [TokenFile(Path(), row, 2**16) for row in ids]

    def drawn(steps, rows=range(100)):
        return np.concatenate([batch_at(step, files, config, rows)[:, 0] for step in steps])

    first = drawn(range(1, 8))
    assert len(set(first)) == 700
    assert np.bincount(first // 10_000, minlength=len(shares)).tolist() == counts(700, shares)
    assert np.array_equal(drawn([3], range(40, 60)), first[240:260])
    step = rng.randint(1, 10**9)
    found = np.bincount(drawn(range(step, step + 3)) // 10_000, minlength=len(shares))
    assert found == pytest.approx(300 * np.array(shares) / sum(shares), abs=3)


def test_a_mixture_resumes_exactly_on_any_ranks_and_reports_what_it_took():
    assert "640 tokens, 0.4 epochs" in train("whole", **MIXED).ok().out
    assert report("whole")["datasets"]["Wiki.v2"] == {"tokens": 640, "epochs": 0.4}
    assert report("whole")["datasets"]["tiny"]["tokens"] == 1920
    train("broken", "--stop-after", 7, **MIXED).ok()
    train("broken", data__dataset="{tiny: 1, Wiki.v2: 1}").refused("shares", "0.75 : 0.25")
    train("broken").refused("shares")
    gptlab("train", "broken/config.yaml", "datasets", "--run-dir", "broken").ok()
    assert_same_run("broken", "whole")
    run_ranks(2, *train_args("ranks", data__dataset="{tiny: 0.75, Wiki.v2: 0.25}"))
    assert_close_runs("ranks", "whole")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("{tiny: 1, Wiki.v2: 9}", ["Wiki.v2", "too few tokens", "max_epochs to 2"]),
        ("{tiny: -1, Wiki.v2: 2}", ["weights"]),
        ("{tiny: 0}", ["weights"]),
        ("[tiny, Wiki.v2]", ["weights"]),
    ],
)
def test_a_bad_mixture_is_refused(value, words):
    train("run", data__dataset=value).refused(*words)


def test_a_test_set_can_be_added_to_a_finished_run_and_its_tokens_are_watched():
    train("run").ok()
    before = weights("run"), report("run")["test_loss"]
    train("run", data__test_sets="[Wiki.v2]").ok()
    assert (weights("run"), report("run")["test_loss"]) == before
    own = measured("run", "datasets/Wiki.v2")["test_loss"]
    assert report("run")["test_losses"] == {"Wiki.v2": pytest.approx(own)}

    shutil.rmtree("datasets/Wiki.v2")
    write_dataset("Wiki.v2", np.arange(99) % 5, np.arange(99) % 7)
    train("run", data__test_sets="Wiki.v2").refused("test set Wiki.v2")


def test_an_export_names_no_private_dataset(workspace):
    private = workspace / "datasets/Wiki.v2"
    train("run", data__dataset=f"{{tiny: 3, {private}: 1}}", data__test_sets=private).ok()
    gptlab("export", "run", "--out", "out").ok()
    card = Path("out/README.md").read_text()
    assert ("a-local-dataset-2" in card, "Wiki" in card) == (True, False)


@pytest.mark.slow
def test_a_study_compares_arms_of_different_data_on_a_named_test_set(started):
    mixed = "b: {data.dataset: {Wiki.v2: 1, tiny: 1}}"
    write(f"{{a: {{}}, {mixed}}}", more="set: {data.test_sets: [tiny]}")
    assert "not compared" in study().ok().out
    write(f"{{a: {{}}, {mixed}}}", more="set: {data.test_sets: [tiny]}\ntest_set: Wiki.v2")
    study().ok()
    assert arms()["b"]["verdict"] == "better"
    assert losses("a")[0] == report("out/runs/a/seed-1")["test_losses"]["Wiki.v2"]
    write("{a: {data.dataset: [tiny, Wiki.v2]}}", more="set: {train.tokens: 128}")
    gptlab("study", "s", "datasets").refused("different tokens")


def test_a_dataset_that_holds_nothing_out_is_trained_on_without_a_test_loss():
    Path("all.txt").write_text("to be or not to be " * 200)
    prepare("all.txt", out="datasets/all").ok()
    assert "holds nothing out" in train("run", data__dataset="all").ok().out
    assert (report("run")["status"], report("run")["test_loss"]) == ("completed", None)
    assert "finished" in train("run", data__dataset="all").ok().err
    gptlab("export", "run", "--out", "out").ok()
    gptlab("report", "run").ok()
    write(more="set: {data.dataset: all}")
    study().refused("holds nothing out")
