"""What a model card says is true, and an unfinished run is never passed on without a word."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from support.processes import Forked, gptlab
from support.reference import random_model
from support.runs import report, saved_steps, train, weights
from support.studies import study, write

import gpt
from gpt.hub.export import export
from gpt.inference.loading import LoadedModel
from gpt.training.trainer import Trainer

HOLD = {"train__schedule": "warmup_hold_decay", "train__warmup_steps": 2}
MUON = {"train__optimizer": "muon"}


def card_of(model, *options):
    gptlab("export", model, "--out", "card", "--overwrite", *options).ok()
    return Path("card/README.md").read_text()


def follow(card, *more):
    """Run the card's command. Returns the weights that it ends in."""
    words = shlex.split(card.split("```sh\n")[1].split("```")[0])
    assert words[:4] == ["uv", "run", "ddp_train.py", "recipe.yaml"]
    gptlab("train", "card/recipe.yaml", *words[4:], "--run-dir", "again", *more).ok()
    return weights("again")


@pytest.mark.slow
def test_the_card_of_an_upper_rung_reproduces_it_without_the_study(started):
    ladder = "ladder: {1: {train.tokens: 1280}, 2: {train.tokens: 2560}, 4: {train.tokens: 3840}}"
    shared = "{train.schedule: warmup_hold_decay, train.warmup_steps: 2, train.optimizer: muon}"
    write("{a: {}}", "[1]", f"{ladder}\nset: {shared}")
    study().ok()
    top = "out/rungs/4/runs/a/seed-1"
    assert report(top)["start"]["step"] == 12
    card, wanted = card_of(top), weights(top)
    shutil.rmtree("out")
    assert follow(card) == wanted
    assert "The checkpoint that the run branched from" not in card


@pytest.mark.parametrize(
    ("parent", "change", "needs_its_parent"),
    [
        (HOLD, {}, False),
        ({}, {}, True),  # a longer cosine has other rates from the start
        (HOLD, {"train__learning_rate": 1e-3}, True),
        (HOLD, {"train__head_learning_rate": 1e-3}, True),
        (HOLD | MUON, {"train__muon_learning_rate": 0.01}, True),
    ],
)
def test_the_card_of_a_branch_says_whether_it_needs_its_parent(parent, change, needs_its_parent):
    train("parent", "--stop-after", 5, **parent, train__tokens=1280).ok()
    train("run", **parent | change, train__tokens=1408, train__branch_from="parent").ok()
    card = card_of("run")
    assert ("The checkpoint that the run branched from" in card) == needs_its_parent
    more = ["--set", "train.branch_from=parent"] if needs_its_parent else []
    assert follow(card, *more) == weights("run")


def test_the_card_of_an_earlier_checkpoint_of_a_completed_run_reproduces_that():
    train("run").ok()
    card = card_of(earlier := "run/checkpoints/step-00000010")
    assert "| Steps | 10 of 20 |" in card
    assert follow(card) == Path(earlier, "model.safetensors").read_bytes()


def test_a_card_claims_no_history_that_is_not_known():
    export(LoadedModel(random_model(), "bytes", Path()), Path("foreign"), "foreign")
    assert "no instruction" not in Path("foreign/README.md").read_text()
    train("tuned", train__init_from="foreign", train__tokens=256).ok()
    card = card_of("tuned")
    assert "no instruction" not in card
    assert "The model that the run started from" in card
    train("again", train__init_from="tuned", train__tokens=256).ok()
    assert "| Tokens in all | at least 512 |" in card_of("again")


def test_an_export_of_an_export_keeps_what_is_known_of_its_run():
    train("run", "--stop-after", 3).ok()
    gptlab("export", "run", "--out", "first", "--allow-unfinished").ok()
    gptlab("export", "first", "--out", "card").refused("step 3 of 20")
    card = card_of("first", "--allow-unfinished")
    assert "unfinished" in card
    assert "no record" not in card


def test_an_unfinished_run_needs_the_flag_under_any_of_its_names(hub):
    train("run", "--stop-after", 12).ok()
    shutil.copytree("run/checkpoints/latest", "copy")
    words = "step 12 of 20", "--allow-unfinished"
    for model in ("run", "run/checkpoints/latest", "copy"):
        gptlab("export", model, "--out", "card").refused(*words)
    gptlab("export", "run", "--gguf", "--out", "card").refused(*words)
    for options in ([], ["--with-state"]):
        Forked("upload", "run", "me/model", *options, env=hub.env).wait().refused(*words)
    assert not hub.requests
    assert not Path("card").exists()

    card = card_of("run", "--allow-unfinished")
    assert "**The run is unfinished:** these weights are from step 12 of 20." in card
    assert follow(card) == weights("run")
    train("run").ok()
    assert "unfinished" not in card_of("run")


@pytest.mark.parametrize("has_report", [True, False])
@pytest.mark.parametrize("last_step", [14, 60])
def test_a_run_folder_never_stands_for_blown_up_weights(monkeypatch, last_step, has_report):
    """At step 14 there is no verdict yet, and by step 60 there is."""
    train_step = Trainer.train_step

    def blow_up_after_step_10(trainer, step, batch):
        if step.number == 11:
            for weight in trainer.model.parameters():
                weight.data.mul_(30)
        return train_step(trainer, step, batch)

    monkeypatch.setattr(Trainer, "train_step", blow_up_after_step_10)
    train("run", "--stop-after", last_step, train__tokens=128 * 100, train__learning_rate=1e-6)
    assert report("run")["status"] == ("stopped" if last_step == 14 else "diverged")
    assert saved_steps("run")[-1] > 10
    if not has_report:
        Path("run/report.json").unlink()

    gptlab("export", "run", "--out", "card").refused("--allow-unfinished")
    assert "step 10 of 100" in card_of("run", "--allow-unfinished")
    assert gpt.evaluate("run", "datasets/tiny").step == 10
    assert "diverged at step" in card_of("run/checkpoints/latest", "--allow-unfinished")


@pytest.mark.parametrize("steps", [1, 9])
def test_a_blown_up_last_step_is_not_taken_for_a_completed_run(steps):
    train("run", train__learning_rate=100, train__tokens=128 * steps, train__weight_decay=0).ok(3)
    Path("run/report.json").unlink()
    gptlab("export", "run", "--out", "card", "--allow-unfinished").refused("diverged at step")
    gptlab("export", "run/checkpoints/latest", "--out", "card").refused("diverged at step")


def test_eval_says_which_step_it_scored():
    train("run", "--stop-after", 12).ok()
    assert "12 of 20" in gptlab("eval", "run", "datasets/tiny").ok().out
    found = json.loads(gptlab("eval", "run", "datasets/tiny", "--json").ok().out)
    assert (found["step"], found["planned_steps"]) == (12, 20)
    assert gpt.evaluate("run/checkpoints/step-00000010", "datasets/tiny").step == 10


def test_a_loss_in_another_precision_does_not_replace_the_stored_one(stranger):
    stranger()
    train("run", train__tokens=256).ok()
    train("other", train__seed=1).ok()
    card_of("other")
    exact, rough = (
        gpt.evaluate("card", "datasets/tiny", like="run", precision=precision).test_loss
        for precision in (None, "bf16")
    )
    assert f"{exact:.6f}" != f"{rough:.6f}"
    assert f"{exact:.6f}" in gptlab("report", "run", "card", "--datasets", "nowhere").ok().out
