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
from safetensors.torch import save_file
from support.processes import ROOT, Command, Forked, gptlab
from support.reference import random_ids
from support.runs import assert_same_run, report, snapshot, train, train_args

import gpt
from gpt.model.transformer import Block
from gpt.parts import provenance
from gpt.study.launch import LocalLauncher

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
    ("old", "new"),
    [
        ("x / (size + self.eps)", "x / (size.detach() + self.eps)"),
        ("result.square().mean()", "result.abs().mean()"),
        ("nn.init.orthogonal_(", "nn.init.xavier_normal_("),
        ("self.value = 0.0", "self.value = 0.5"),  # in a class that the optimizer uses
        ("self.count += 1", "self.count += 1 if self.count < 10**6 else 2"),  # acts only late
        ("p.grad > 1e-3", "p.grad >= 1e-3"),
        ("power: float = 1.0", "power: float = 2.0"),
        ("import math", "import numpy as math"),
        ("class Average:", "LpNorm.note = 'patched'\nclass Average:"),
        ("SECRET_IDEA =", "torch.set_flush_denormal(False)\nSECRET_IDEA ="),
    ],
)
def test_an_edit_to_what_a_run_can_reach_is_refused_with_its_diff(old, new):
    train("run", "--stop-after", 2, **OWN).ok()
    before = snapshot("run")
    edit(old, new)
    message = train("run", **OWN).refused("zoo.py", "--accept-code-change", "--run-dir").err
    added = "".join(line for line in message.splitlines() if line.startswith("+"))
    wanted = new.partition("\n")[0].replace("1e-3", "0.001").replace(" ", "")
    assert wanted in added.replace(" ", "")
    train("run", "--dry-run", **OWN).refused("zoo.py")
    assert snapshot("run") == before


def test_edits_that_change_nothing_are_no_obstacle():
    train("unbroken", **OWN).ok()
    train("run", "--stop-after", 2, **OWN).ok()
    edit("import gpt\n", "import gpt\nimport os\n# A note.\nclass Unrelated(nn.Module): size = 3\n")
    edit("1234.5", "99")
    edit(
        "return x / (size + self.eps) * self.weight",
        '"""Why."""\n        return (x/(size+self.eps))*self.weight',
    )
    edit("With state of every kind", "With all kinds of state")
    edit('gpt.log_metric("layer", self.layer)', 'if self.training: gpt.log_metric("top", x.max())')
    train("run", **OWN).ok()
    assert_same_run("run", "unbroken")
    assert Path("run/code/zoo.py").read_bytes() == Path("zoo.py").read_bytes()
    Path("zoo.py").rename("ideas.py")
    edit("zoo.py", "ideas.py", "tiny.yaml")
    spelt_out = OWN | {"model__norm_type": "{name: lp, power: 1}"}
    assert "is finished" in train("unbroken", **spelt_out).ok().err


def test_an_accepted_change_keeps_both_versions_and_is_told():
    original = Path("zoo.py").read_text()
    for name in ("run", "unchanged"):
        train(name, "--stop-after", 4, **OWN).ok()
    train("unchanged", **OWN).ok()
    edit("(0.9, 0.99)", "(0.9, 0.5)")  # which the optimizer's saved groups must not undo
    train("run", "--accept-code-change", "--stop-after", 8, **OWN).ok()
    train("run", **OWN).ok()

    assert report("run")["test_loss"] != report("unchanged")["test_loss"]
    assert report("run")["code_changes"] == [{"step": 4, "names": ["zoo.py"]}]
    assert Path("run/earlier-code/step-00000004/zoo.py").read_text() == original
    assert Path("run/code/zoo.py").read_text() == Path("zoo.py").read_text()
    gptlab("export", "run", "--out", "out").ok()
    assert "zoo.py after step 4" in Path("run/report.md").read_text()
    assert "the code after step 4" in Path("out/README.md").read_text()

    before = snapshot("unchanged")
    train("unchanged", **OWN).refused("zoo.py")
    assert "from before the change" in train("unchanged", "--accept-code-change", **OWN).ok().err
    assert snapshot("unchanged") == before


def test_a_branch_may_have_another_schedule_but_no_other_code():
    train("run", "--stop-after", 4, **OWN).ok()
    edit("self.start / step", "2 * self.start / step")
    train("one", "--stop-after", 5, train__branch_from="run", **OWN).ok()
    edit("self.count += 1", "self.count += 2")
    for words in ([], ["--dry-run"]):
        train("two", *words, train__branch_from="run", **OWN).refused("self.count += 2")


READER = """
import json, os, pathlib, sys
import numpy, safetensors.torch, torch, gpt
sys.path.insert(0, os.path.abspath("elsewhere"))
{top}
UNUSED = pathlib.Path("unused.txt").read_text()

@gpt.register("schedule", "read")
class Read:
    def __init__(self, config, path: str = ""):
        self.path = path
    def __call__(self, step, steps):
        with open("log.txt", "a") as log:
            log.write("asked")
        return float({value})
"""


@pytest.mark.parametrize(
    ("top", "value", "name"),
    [
        ("RATE = json.load(open('rate.txt'))", "RATE", "rate.txt"),
        ("", "numpy.loadtxt(self.path)", "rate.txt"),
        ("", "(pathlib.Path(__file__).parent / 'rate.txt').read_text()", "rate.txt"),
        ("", "safetensors.torch.load_file('rate.safetensors')['rate']", "rate.safetensors"),
        ("RATE = os.environ.get('MY_RATE', 1)", "RATE", "$MY_RATE"),
        ("ALL = dict(os.environ)", "ALL['LOW_RANK']", "$LOW_RANK"),
        ("exec(open('elsewhere/rate_module.py').read())", "RATE", "rate_module.py"),
        ("import rate_module", "rate_module.RATE", "rate_module.py"),
    ],
)
def test_what_a_part_reads_is_part_of_its_run(top, value, name, monkeypatch):
    def set_rate(rate):
        Path("rate.txt").write_text(str(rate))
        save_file({"rate": torch.tensor(rate)}, "rate.safetensors")
        monkeypatch.setenv("MY_RATE", str(rate))
        monkeypatch.setenv("LOW_RANK", str(rate))
        Path("elsewhere/rate_module.py").write_text(f"RATE = {rate}")

    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("elsewhere").mkdir()
    Path("unused.txt").write_text("one")
    Path("zoo.py").write_text(READER.format(top=top, value=value))
    set_rate(0.5)
    chosen = {"train__schedule": "{name: read, path: rate.txt}"}
    train("run", "--stop-after", 2, **chosen).ok()
    if "exec" not in top:  # which may use anything in its file
        Path("unused.txt").write_text("two")
    train("run", "--stop-after", 3, **chosen).ok()
    set_rate(0.25)
    train("run", **chosen).refused(name, "has changed")


def test_a_file_that_is_first_read_late_in_a_run_counts_too():
    edit("self.count += 1", "self.count += int(open('late.txt').read()) if self.count > 7 else 1")
    Path("late.txt").write_text("1")
    train("run", "--stop-after", 12, **OWN).ok()
    train("run", "--stop-after", 13, **OWN).ok()
    Path("late.txt").write_text("2")
    train("run", **OWN).refused("late.txt")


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


def test_a_study_that_accepts_a_change_says_so_and_refuses_the_next(started):
    Path("s.yaml").write_text(STUDY + "[1]")
    gptlab("study", "s", "datasets").ok()
    Path("s.yaml").write_text(STUDY + "[1, 2]")
    edit("* self.weight", "* -self.weight")
    gptlab("study", "s", "datasets", "--accept-code-change").ok()
    gptlab("study", "s", "datasets").ok()
    arms = json.loads(Path("studies/s/study.json").read_text())["arms"]
    assert not arms["a"]["notes"]
    assert arms["b"]["notes"][0].startswith("1 of 2 runs trained, wholly or in part, before")
    assert "accepted change to the code, in zoo.py" in Path("studies/s/report.md").read_text()
    kept = {Path(f"studies/s/runs/b/seed-{seed}/code/zoo.py").read_text() for seed in (1, 2)}
    assert len(kept) == 2
    edit("* -self.weight", "* 2 * self.weight")
    gptlab("study", "s", "datasets").refused("zoo.py")


@pytest.fixture
def edit_gptlab(monkeypatch):
    """Changes the source that gptlab believes it is running."""

    def change(file, old, new):
        assert old.encode() in provenance.PACKAGE[file]
        source = provenance.PACKAGE[file].replace(old.encode(), new.encode(), 1)
        monkeypatch.setitem(provenance.PACKAGE, file, source)
        provenance.zipped_package.cache_clear()

    yield change
    provenance.zipped_package.cache_clear()


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("training/trainer.py", "return loss_scale /", "return 2 * loss_scale /"),
        ("training/trainer.py", "step(step.lr_factor)", "step(step.lr_factor / 2)"),
        ("optim/schedule.py", "step <= self.warmup_steps", "step < self.warmup_steps"),
        ("optim/adamw.py", "amsgrad=False", "amsgrad=True"),
        ("optim/schedule.py", "math.cos(", "math.sin("),
        ("data/batches.py", "self.rank * count", "0"),
        ("data/permutation.py", "def shuffled(", "@reversed_order\ndef shuffled("),
        ("model/__init__.py", '."""', '."""\nimport torch\ntorch.tanh = torch.sin'),
        ("model/inits.py", "tensor.normal_()", "tensor.uniform_()"),
        ("inference/held_out.py", "def loss_sums(", "@halved\ndef loss_sums("),
    ],
)
def test_an_edit_to_gptlabs_own_training_is_refused(file, old, new, edit_gptlab, monkeypatch):
    train("run", "--stop-after", 1).ok()
    edit_gptlab(f"gpt/{file}", old, new)
    train("run").refused(f"gpt/{file}", "\n+", "PYTHONPATH=")
    monkeypatch.setattr(gpt, "__version__", "99.0")  # an upgrade is judged by the saved logits
    train("run", "--stop-after", 2).ok()


def test_an_edit_to_what_gptlab_does_not_use_for_a_run_is_no_obstacle(edit_gptlab):
    train("run", "--stop-after", 1).ok()
    edit_gptlab("gpt/optim/muon.py", "3.4445", "3.0")
    edit_gptlab("gpt/model/norms.py", "torch.tanh(", "torch.sin(")
    edit_gptlab("gpt/model/transformer.py", "class GPT(", "class New: ...\n\n\nclass GPT(")
    edit_gptlab("gpt/optim/schedule.py", "if falling else 1", "if falling else 0")
    edit_gptlab("gpt/records/charts.py", "def draw_run(", "@other\ndef draw_run(")
    train("run").ok()


def test_finished_runs_of_another_version_are_judged_by_their_logits(started, monkeypatch):
    Path("s.yaml").write_text(STUDY + "[1]")
    gptlab("study", "s", "datasets").ok()
    train("run").ok()
    monkeypatch.setattr(gpt, "__version__", "99.0")
    gptlab("study", "s", "datasets").ok()
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda *arguments: 2 * forward(*arguments))
    gptlab("study", "s", "datasets").refused("no longer give the logits")
    train("run").refused("no longer give the logits")


def after_the_first_run(monkeypatch, change):
    outcome, changes = LocalLauncher.poll, [change]
    monkeypatch.setattr(
        LocalLauncher, "poll", lambda *a: (changes and changes.pop()(), outcome(*a))[1]
    )


def test_an_edit_while_a_study_runs_does_not_reach_it(started, monkeypatch):
    train("alone", model__norm_type="lp", train__seed=1).ok()
    Path("s.yaml").write_text(STUDY + "[1]")
    after_the_first_run(monkeypatch, lambda: edit("* self.weight", "* -self.weight"))
    gptlab("study", "s", "datasets").ok()
    assert_same_run("studies/s/runs/b/seed-1", "alone")


def test_an_edit_to_gptlab_while_a_study_runs_stops_it(started, monkeypatch, edit_gptlab):
    Path("s.yaml").write_text(STUDY + "[1]")
    start, words = LocalLauncher.start, ["self.final_norm(x)", "self.final_norm(2 * x)"]

    def start_with_other_code(launcher, trial, arguments):
        if len(started) != 1:
            return start(launcher, trial, arguments)
        edit_gptlab("gpt/model/transformer.py", *words)
        process = start(launcher, trial, arguments)
        edit_gptlab("gpt/model/transformer.py", *reversed(words))
        return process

    monkeypatch.setattr(LocalLauncher, "start", start_with_other_code)
    gptlab("study", "s", "datasets").refused("changed while the study ran", "transformer.py")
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
    command = gptlab("eval", "edited", "datasets/tiny").refused("no longer").err.splitlines()[-1]
    printed = Command("sh", "-c", f"{command} --json", cwd=Path.cwd()).wait().ok().out
    assert json.loads(printed)["test_loss"] == report("edited")["test_loss"]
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
        assert b"state of every kind" not in content, name  # a docstring
        assert not name.endswith((".diff", ".zip"))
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
