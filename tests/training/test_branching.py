"""Carrying a run further: branches, unseen data, kept steps, and a ladder's trunk."""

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
    metrics,
    report,
    saved_steps,
    train,
    train_args,
    weights,
    write_dataset,
)
from support.studies import study, write

from gpt.config import load_config
from gpt.data.batches import BatchReader, order_key
from gpt.data.token_file import TokenFile

HOLD = {"train__schedule": "warmup_hold_decay", "train__warmup_fraction": 0.1}
TRUNK = "parent/checkpoints/step-00000012"


@pytest.mark.parametrize("more", [{}, {"train__optimizer": "muon", "model__drop_rate": 0.1}])
def test_a_branch_from_the_hold_ends_in_the_bytes_of_a_longer_run(more):
    train("parent", train__keep_steps=12, train__keep_checkpoints=1, **HOLD, **more).ok()
    assert saved_steps("parent") == [12, 20]
    longer = {"train__tokens": 5120, **HOLD, **more}
    train("parent", **longer).refused(
        "train.branch_from=parent/checkpoints/step-00000020", "12, 20"
    )
    train("whole", **longer | {"train__warmup_fraction": 0.05}).ok()

    # What the config leaves out is the parent's, and once begun the branch needs no parent.
    branch = {"train__tokens": 5120, "train__branch_from": TRUNK}
    assert "28 steps" in train("branch", "--dry-run", **branch).ok().out
    assert "Branching at step 12" in train("branch", "--stop-after", 15, **branch).ok().err
    shutil.rmtree("parent")
    train("branch", **branch).ok()
    assert_same_run("branch", "whole")
    assert (
        "branched from parent at step 12, after 1,536 tokens"
        in Path("branch/report.md").read_text()
    )
    assert report("branch")["total_tokens"] == 5120


def test_a_branch_may_change_its_rates_and_schedule_on_any_ranks():
    train("parent", train__keep_steps=12, **HOLD).ok()
    changes = {
        "train__schedule": "cosine",
        "train__head_learning_rate": 0,
        "train__branch_from": TRUNK,
    }
    assert "not this schedule's" in train("branch", **changes).ok().err
    assert metrics("branch", "loss")[:13] == metrics("parent", "loss")[:13]
    assert metrics("branch", "learning_rates")[12]["head"] == 0
    run_ranks(2, *train_args("ranks", **changes))
    assert_close_runs("ranks", "branch")


def test_a_branch_that_changes_anything_else_is_refused(zoo):
    train("parent", train__keep_steps=12, model__norm_type="lp").ok()
    write_dataset("other", np.arange(9000) % 7, np.arange(9000) % 5)
    for setting, words in [
        ({"train__seed": 1}, ["train.seed", "init_from"]),
        ({"train__batch_size": 4}, ["train.batch_size"]),
        ({"data__dataset": "other"}, ["fingerprint"]),
        ({"train__tokens": 128}, ["ends at step 1", "train.tokens"]),
        ({"train__keep_steps": 99}, ["train.keep_steps"]),
        ({"train__branch_from": "parent/checkpoints/step-00000013"}, ["10, 12, 20"]),
    ]:
        train("branch", **{"train__branch_from": TRUNK} | setting).refused(*words)
    Path("zoo.py").write_text(Path("zoo.py").read_text().replace("* self.weight", "* -self.weight"))
    train("branch", train__branch_from=TRUNK).refused("zoo.py")
    assert not Path("branch").exists()


@pytest.mark.parametrize("seed", range(20))
def test_no_descendant_reads_a_token_again_while_some_are_unread(seed):
    rng, file = random.Random(seed), TokenFile(Path(), np.arange(1601, dtype=np.uint16), 2**16)
    visits, read, length = [], [], 8
    for is_last in (False, False, True):
        length //= rng.choice([1, 2])
        settings = [f"train.seed={rng.randint(0, 1)}", f"data.shuffle={rng.random() < 0.7}"]
        settings += [f"model.context_length={length}", "train.batch_size=1"]
        config = load_config("tiny", settings)
        count = (1600 - len(read)) // length if is_last else rng.randint(1, 60)
        read += batch_at(1, [file], config, range(count), [visits])[:, :-1].flatten().tolist()
        assert batch_at(1, [file], config, range(999), [visits]).max() <= 1600
        visits.append((length, order_key(config, 0), count))
    assert sorted(read) == list(range(1600))


@pytest.mark.parametrize("length", [32, 12])
def test_tokens_that_do_not_fit_another_context_length_still_count_as_unread(length):
    data = write_dataset("unique", *np.random.default_rng(0).integers(0, 257, (2, 5121)))
    data["model__positions"] = "rotary"
    train("parent", **data).ok()
    child = {"train__init_from": "parent", "model__context_length": length}
    said = train("child", "--stop-after=0", **data, **child).ok().err
    assert f"left at least {5120 - 2560:,} tokens of unique unread" in said


@pytest.mark.parametrize("parent", ["parent", "export"])
def test_init_from_goes_on_to_unseen_data_and_counts_its_parents_tokens(parent, monkeypatch):
    seen, batch = {}, BatchReader.sequences

    def watched(reader, first, count):
        found = batch(reader, first, count)
        seen.setdefault(reader.config.train.init_from, set()).update(map(bytes, found.numpy()))
        return found

    monkeypatch.setattr(BatchReader, "sequences", watched)
    unique = np.random.default_rng(0).integers(0, 257, (2, 5121))
    data = write_dataset("unique", *unique)
    train("parent", **data).ok()
    gptlab("export", "parent", "--out", "export").ok()
    train("child", train__init_from=parent, **data).ok()
    assert len(seen[None] | seen[parent]) == 320
    assert (
        "left 0 tokens"
        in train("third", "--stop-after=0", train__init_from="child", **data).ok().err
    )

    table = gptlab("report", "parent", "child").ok().out
    gptlab("export", "child", "--out", "out").ok()
    for text in (table, Path("child/report.md").read_text(), Path("out/README.md").read_text()):
        assert "5,120" in text
        assert "after 2,560 tokens" in text
    assert parent == "export" or "weights of parent" in Path("out/README.md").read_text()


def test_a_ladder_over_budgets_shares_one_trunk(started):
    ladder = "ladder: {1: {train.tokens: 1280}, 2: {train.tokens: 2560}, 4: {train.tokens: 5120}}"
    write(
        "{a: {}}",
        "[1]",
        f"{ladder}\nset: {{train.schedule: warmup_hold_decay, train.warmup_fraction: 0.1}}",
    )
    assert all(word in study("--dry-run").ok().out for word in ("8,960", "train.warmup_steps"))
    write(
        "{a: {}}",
        "[1]",
        f"{ladder}\nset: {{train.schedule: warmup_hold_decay, train.warmup_steps: 2}}",
    )
    assert "6,656" in study("--dry-run").ok().out  # 5.2 times the smallest
    study().ok()
    runs = [f"out/rungs/{rung}/runs/a/seed-1" for rung in "124"]
    assert [(report(run)["start"] or {}).get("step") for run in runs] == [None, 6, 12]
    plain = {"train__schedule": "warmup_hold_decay", "train__warmup_steps": 2, "train__seed": 1}
    train("afresh", train__tokens=5120, **plain).ok()
    assert weights("afresh") == weights(runs[-1])
    study().ok()
    assert len(started) == 3
