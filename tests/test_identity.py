"""Code is part of a run's identity, and runs only where it is trusted."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from support.processes import ROOT, Command, Forked, gptlab
from support.reference import random_ids
from support.runs import assert_same_run, report, snapshot, train, train_args

import gpt
from gpt.model.transformer import Block

pytestmark = pytest.mark.usefixtures("zoo")

OWN = {
    "model__norm_type": "lp",
    "model__feed_forward": "penalised",
    "model__init": "orthogonal",
    "train__optimizer": "quirky",
    "train__schedule": "inverse_root",
}


def edit(old, new, file="zoo.py"):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("x / (size + self.eps)", "x / (size + self.eps).sqrt()", "the model"),
        ("x / (size + self.eps)", "x / (size + self.eps * self.eps)", "the model"),
        ("torch.ones(width))", "torch.full((width,), 1.001))", "the init"),
        ("torch.ones(width))", "torch.ones(width), requires_grad=False)", "the gradient"),
        ("x / (size + self.eps)", "x / (size.detach() + self.eps)", "the gradient"),
        (
            "self.act(self.up(x))",
            "F.dropout(self.act(self.up(x)), 0.1, self.training)",
            "the model",
        ),
        ("result.square().mean()", "result.abs().mean()", "the model"),
        ("nn.init.orthogonal_(", "nn.init.xavier_normal_(", "the init"),
        ('sum(state["recent"])', 'state["recent"][-1]', "the optimizer"),
        (
            "math.sqrt(self.start / step))",
            "math.sqrt(self.start / step) * (step < steps))",
            "schedule",
        ),
        ("1e-3).to(", "1.0001e-3).to(", "a number"),
        ("power: float = 1.0", "power: float = 2.0", "model.norm_type.power was 1.0"),
    ],
)
def test_an_edit_that_changes_the_run_is_refused(old, new, words):
    train("run", "--stop-after", 2, **OWN).ok()
    before = snapshot("run")
    edit(old, new)
    train("run", **OWN).refused(words, "zoo.py", "--run-dir")
    assert snapshot("run") == before


def test_edits_that_change_nothing_are_no_obstacle():
    train("unbroken", **OWN).ok()
    train("run", "--stop-after", 2, **OWN).ok()
    edit("import gpt\n", "import gpt\n# A note.\nclass Unrelated(nn.Module): size = 3\n")
    edit("1234.5", "99")
    edit(
        "return x / (size + self.eps) * self.weight",
        "y = x / (self.eps + size)\n        return self.weight * y",
    )
    edit("power: float = 1.0", "power: float = 1.0, later: int = 3")
    edit('gpt.log_metric("layer", self.layer)', 'gpt.log_metric("top", x.max())')
    train("run", **OWN).ok()
    assert_same_run("run", "unbroken")
    assert Path("run/code/zoo.py").read_bytes() == Path("zoo.py").read_bytes()
    spelt_out = OWN | {"model__norm_type": "{name: lp, power: 1}"}
    assert "is finished" in train("unbroken", **spelt_out).ok().err


def test_a_finished_run_keeps_its_own_code_and_what_that_imports():
    Path("tools").mkdir()
    Path("tools/__init__.py").write_text("from .signs import SIGN")
    Path("tools/signs.py").write_text("SIGN = 1.0")
    edit("import gpt\n", "import gpt\nimport tools\n")
    edit("* self.weight", "* self.weight * tools.SIGN")
    train("run", **OWN).ok()
    Path("tools/signs.py").write_text("SIGN = 2.0")
    train("run", **OWN).refused("tools/signs.py")
    train("other", **OWN).ok()

    shutil.copytree("run/checkpoints/latest", "copied")
    gptlab("export", "run", "--out", "out").ok()
    for name, run in (("run", "run"), ("other", "other"), ("copied", "run"), ("out", "run")):
        result = gpt.evaluate(name, "datasets/tiny", like=run)
        assert result.test_loss == report(run)["test_loss"]
    gptlab("train", "run/config.yaml", "datasets", "--run-dir", "again").ok()
    assert_same_run("again", "run")


STUDY = "base: tiny\nbaseline: a\narms: {a: {}, b: {model.norm_type: lp}}\nseeds: "


def test_a_study_never_pools_two_versions(started):
    Path("s.yaml").write_text(STUDY + "[1]")
    gptlab("study", "s", "datasets").ok()
    Path("s.yaml").write_text(STUDY + "[1, 2]")
    edit("* self.weight", "* -self.weight")
    gptlab("study", "s", "datasets").refused("runs/b/seed-1", "zoo.py")
    edit("* -self.weight", "* self.weight  # as it was")
    gptlab("study", "s", "datasets").ok()
    assert len(started) == 4


def after_the_first_run(monkeypatch, change):
    from gpt.study.launch import Launcher

    outcome, changes = Launcher._outcome, [change]
    monkeypatch.setattr(
        Launcher, "_outcome", lambda *a: (changes and changes.pop()(), outcome(*a))[1]
    )


def test_an_edit_while_a_study_runs_does_not_reach_it(started, monkeypatch):
    train("alone", model__norm_type="lp", train__seed=1).ok()
    Path("s.yaml").write_text(STUDY + "[1]")
    after_the_first_run(monkeypatch, lambda: edit("* self.weight", "* -self.weight"))
    gptlab("study", "s", "datasets").ok()
    assert_same_run("studies/s/runs/b/seed-1", "alone")


def test_an_edit_to_gptlab_while_a_study_runs_stops_it(started, monkeypatch):
    Path("s.yaml").write_text(STUDY + "[1]")
    forward = Block.forward
    with monkeypatch.context() as patch:
        after_the_first_run(
            patch, lambda: patch.setattr(Block, "forward", lambda *a: 2 * forward(*a))
        )
        gptlab("study", "s", "datasets").refused("changed while the study ran")
    gptlab("study", "s", "datasets").ok()
    assert started == ["a, seed 1", "b, seed 1", "b, seed 1"]


@pytest.mark.slow
def test_an_edit_inside_a_checkout_is_recorded_noticed_and_exported():
    from transformers import AutoModelForCausalLM

    shutil.copytree(ROOT / "gpt", "fork/gpt", ignore=shutil.ignore_patterns("__pycache__"))
    author = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "First"]):
        subprocess.run(["git", "-C", "fork", *words], check=True)
    commit = subprocess.check_output(["git", "-C", "fork", "rev-parse", "HEAD"], text=True).strip()

    def fork(*args):
        env = {"PYTHONPATH": os.path.abspath("fork")}  # noqa: PTH100
        return Command(sys.executable, "-m", "gpt", *args, env=env).wait()

    train("stock", "--stop-after", 5).ok()
    edit(
        "class Block(nn.Module):",
        "class Block(nn.Module):  # mine",
        "fork/gpt/model/transformer.py",
    )
    fork(*train_args("stock", "--stop-after", 6)).ok()
    edit(
        "return x + self.dropout(",
        "return x + 0.9 * self.dropout(",
        "fork/gpt/model/transformer.py",
    )
    fork(*train_args("stock")).refused("gpt/model/transformer.py")
    fork("sample", "stock").refused("no longer computes", "gpt/model/transformer.py")

    fork(*train_args("edited")).ok()
    assert report("edited")["code"]["commit"] == commit
    assert "+        return x + 0.9 *" in Path("edited/code/gptlab.diff").read_text()
    assert "trust_remote_code=True" in fork("export", "edited", "--out", "out").ok().out
    gptlab("sample", "out").refused("no longer computes")
    theirs = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    tokens = load_file("datasets/tiny/validation.safetensors")["tokens"].astype(int)
    rows = torch.from_numpy(tokens)[1000:].unfold(0, 17, 16)[:64]
    loss = torch.nn.functional.cross_entropy(theirs(rows[:, :-1]).logits.mT, rows[:, 1:])
    assert loss.item() == pytest.approx(report("edited")["test_loss"], abs=1e-5)


def test_every_load_notices_other_code_and_no_export_is_published_unchecked(monkeypatch):
    train("run").ok()
    gptlab("export", "run", "--out", "out").ok()
    shutil.copytree(
        "run/checkpoints/latest", "bare", ignore=lambda _, n: {*n} - {"model.safetensors"}
    )
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda self, x, c: forward(self, x, c) + 0.01 * x)
    for model in ("run", "out", "bare"):
        gptlab("sample", model).refused("no longer computes")
    train("child", train__init_from="run").refused("no longer computes")
    train("patched").ok()
    gptlab("export", "patched", "--out", "false").refused("logits are not ours")
    assert not Path("false").exists()


def test_an_export_that_was_trained_on_in_transformers_still_loads():
    from transformers import AutoModelForCausalLM

    train("run").ok()
    gptlab("export", "run", "--out", "out").ok()
    theirs, ids = AutoModelForCausalLM.from_pretrained("out"), random_ids(1, 9)
    theirs.lm_head.weight.data *= 2
    theirs.save_pretrained("tuned")
    torch.testing.assert_close(gpt.load("tuned").model(ids), theirs(ids).logits)


def test_code_that_came_with_a_model_runs_only_if_it_is_trusted(stranger):
    edit("* self.weight", "* self.weight * MARK")
    edit("import gpt\n", "import gpt\nMARK = open('ran', 'w').write('1')\n")
    train("run", "--stop-after", 5, model__norm_type="lp").ok()
    train("ours_alone").ok()
    gptlab("export", "run", "--out", "out", "--allow-unfinished").ok()
    Path("plain.yaml").write_text(Path("tiny.yaml").read_text().replace("imports: [zoo.py]", ""))
    Path("s.yaml").write_text("base: run/config.yaml\nbaseline: a\narms: {a: {}}\nseeds: [1]")
    Path("ran").unlink()
    Path("roundabout/checkpoints").mkdir(parents=True)
    Path("roundabout/config.yaml").write_text("extends: ../tiny.yaml")
    stranger()
    commands = [
        ["configs", "roundabout/config.yaml"],
        ["sample", "run"],
        ["eval", "out", "datasets/tiny"],
        ["export", "run/checkpoints/latest", "--out", "again", "--allow-unfinished"],
        ["configs", "run/config.yaml"],
        ["train", "out/recipe.yaml", "datasets", "--dry-run"],
        ["train", "plain", "datasets", "--dry-run", "--set=train.init_from=run"],
        ["study", "s", "datasets", "--dry-run"],
        ["train", "run/config.yaml", "datasets", "--run-dir", "run"],
    ]
    for command in [*commands, ["bench", "run/config.yaml"]]:
        gptlab(*command).refused("--trust-code", ".py")
    gptlab("sample", "ours_alone").ok()
    assert not Path("ran").exists()

    for command in commands:
        gptlab("sample", "run").refused("--trust-code")  # only training makes it known
        gptlab(*command, "--trust-code").ok()
    gptlab("sample", "run").ok()
    edit("import gpt\n", "import gpt \n", "run/checkpoints/latest/code/zoo.py")
    gptlab("sample", "run").refused("--trust-code")


def test_an_uploaded_state_holds_only_the_runs_parts_and_resumes(hub, stranger):
    train("run", "--stop-after", 12, **OWN).ok()
    Forked(
        "upload", "run", "me/model", "--with-state", "--allow-unfinished", env=hub.env
    ).wait().ok()
    for name, content in hub.repos["me/model"].files.items():
        assert b"SECRET" not in content, name
        assert not name.endswith(".diff")
        Path("fetched", name).parent.mkdir(parents=True, exist_ok=True)
        Path("fetched", name).write_bytes(content)
    Forked("sample", "me/model", env=hub.env).wait().ok()
    train("run", **OWN).ok()
    Forked(
        "upload", "run", "me/model", "--with-state", "--allow-unfinished", env=hub.env
    ).wait().ok()
    assert not [name for name in hub.repos["me/model"].files if "step-00000012" in name]

    stranger()
    command = ("train", "fetched/run/config.yaml", "datasets", "--run-dir", "fetched/run")
    gptlab(*command).refused("--trust-code")
    gptlab(*command, "--trust-code").ok()
    assert_same_run("fetched/run", "run")


def test_the_users_own_files_in_a_code_folder_stay():
    Path("run/code").mkdir(parents=True)
    Path("run/code/zoo.py").write_text("mine")
    train("run", **OWN).refused("run/code/zoo.py", "overwritten")
    shutil.copy("zoo.py", "run/code")
    train("run", "--stop-after", 1).ok()
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("imports: [zoo.py]", ""))
    train("run").ok()
    assert Path("run/code/zoo.py").exists()
    assert json.loads(Path("run/code/gptlab.json").read_text())["gptlab"] == gpt.__version__
