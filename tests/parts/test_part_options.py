"""A part's options are settings like any other, and a part that cannot work is refused by name."""

from pathlib import Path

import pytest
from support.processes import ROOT, gptlab, torchrun
from support.runs import report, resolved, strict_json, train, train_args

from gpt.study.design import load_study

pytestmark = pytest.mark.usefixtures("zoo")

NARROW = "model.feed_forward"


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ([], {"name": "narrow", "hidden": 128}),
        ([f"{NARROW}.hidden=2.56e2"], {"name": "narrow", "hidden": 256}),
        ([f"{NARROW}.ACT=SiLU"], {"name": "narrow", "hidden": 128, "act": "silu"}),
        (
            [f"{NARROW}={{name: Narrow, act: silu}}"],
            {"name": "narrow", "hidden": 128, "act": "silu"},
        ),
        ([f"{NARROW}=narrow"], "narrow"),
        ([f"{NARROW}=gelu"], "gelu"),
        ([f"{NARROW}={{name: penalised, weight: 2}}"], {"name": "penalised", "weight": 2.0}),
        ([f"{NARROW}.weight=2", f"{NARROW}=penalised"], {"name": "penalised", "weight": 2.0}),
    ],
)
def test_options_go_to_the_part_that_they_were_meant_for(overrides, wanted):
    Path("deep").mkdir()
    Path("deep/base.yaml").write_text(f"extends: ../tiny\n{NARROW}: narrow")
    Path("deep/mine.yaml").write_text(f"extends: base\n{NARROW}.hidden: 128")
    config = resolved("deep/mine", *overrides)
    assert config.model_dump()["model"]["feed_forward"] == wanted


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (f"{NARROW}=narow", ["--set", "Did you mean narrow?"]),
        (f"{NARROW}={{name: narrow, hiden: 1}}", [f"{NARROW}.hiden", "Did you mean hidden?"]),
        (f"{NARROW}={{name: narrow, hidden: 1.5}}", [f"{NARROW}.hidden", "whole number"]),
        (f"{NARROW}={{name: narrow, act: tanh}}", ["'relu' or 'silu'"]),
        (f"{NARROW}={{name: penalised, weight: much}}", [f"{NARROW}.weight", "number"]),
        (f"{NARROW}.hidden=3", ["not an option of gelu"]),
        (f"{NARROW}=[a, b]", ["--set", NARROW]),
        ("model.norm_type={name: lp, power: nan}", ["finite"]),
        ("train.optimizer={name: sgd, lr: 1}", ["train.learning_rate"]),
        ("imports=zo.py", ["Did you mean zoo.py?"]),
        ("imports=[[a]]", ["should list Python files"]),
        ("model={head: tempered, tie_weights: true}", ["model.tie_weights", "model.head"]),
        ("model={embedding: factored, tie_weights: true}", ["model.tie_weights", "factored"]),
        ("model={attention: convolution, positions: rotary}", ["no layer applies it"]),
    ],
)
def test_a_bad_choice_gets_one_message(setting, words):
    train("run", "--dry-run", "--set", setting).refused(*words)


def cells(text):
    Path("s.yaml").write_text(f"base: tiny\nseeds: [1, 2]\nbaseline: a\n{text}")
    return {
        arm: [cell.config.model_dump()["model"]["feed_forward"] for cell in found]
        for arm, found in load_study("s", Path("out")).rungs[""].items()
    }


def test_a_grid_tunes_an_option_in_the_arms_that_have_it():
    arms = (
        f"arms: {{a: {{}}, b: {{{NARROW}: narrow}}, c: {{{NARROW}: {{name: narrow, hidden: 4}}}}}}"
    )
    sizes = [{"name": "narrow", "hidden": hidden} for hidden in (8, 16, 4)]
    found = cells(f"{arms}\ngrid: {{{NARROW}.hidden: [8, 16]}}")
    assert found == {"a": ["gelu"], "b": sizes[:2], "c": sizes[2:]}
    found = cells(f"arms: {{a: {{{NARROW}: [gelu, {{name: narrow, hidden: 8}}]}}}}")
    assert found == {"a": ["gelu", sizes[0]]}
    Path("s.yaml").write_text(Path("s.yaml").read_text() + f"\ngrid: {{{NARROW}.hiden: [1, 2]}}")
    gptlab("study", "s", "datasets").refused(f"{NARROW}.hiden", "any arm")


@pytest.mark.parametrize(("betas", "count"), [("[0.5, 0.6]", 1), ("[[0.5, 0.6], [0.7, 0.8]]", 2)])
def test_a_list_that_an_option_takes_is_no_grid(betas, count):
    assert (
        len(cells(f"arms: {{a: {{train.optimizer: {{name: quirky, betas: {betas}}}}}}}")["a"])
        == count
    )


def test_two_arms_can_import_two_versions_of_a_file(started):
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("imports: [zoo.py]", ""))
    Path("new").mkdir()
    Path("new/zoo.py").write_text(
        Path("zoo.py").read_text().replace("* self.weight", "* -self.weight")
    )
    cells("set: {model.norm_type: lp}\narms: {a: {imports: zoo.py}, b: {imports: new/zoo.py}}")
    gptlab("study", "s", "datasets", "--out", "out").ok()
    assert strict_json(Path("out/study.json").read_text())["arms"]["b"]["difference"] != 0
    assert report("out/runs/b/seed-1")["config"]["imports"] == ["code/zoo.py"]


PART = """
import torch, gpt
from torch import nn

@gpt.register("feed_forward", "mine")
class Mine(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.out, self.gate = nn.Linear(32, 32), nn.Parameter(torch.zeros(()))
        {}

    def forward(self, x):
        {}
"""
MEAN = "self.mean.lerp_(x.detach().mean((0, 1)), 0.1 * self.training); "
CAPACITY = (  # an expert takes at most half of the tokens, and the keenest first
    "keen, expert = self.out(x)[..., :4].flatten(0, 1).max(-1); "
    "ahead = ((expert == expert[:, None]) & (keen > keen[:, None])).sum(1); "
    "return x * (ahead < len(keen) / 2).view(len(x), -1, 1)"
)


def write_part(forward, constructor="pass"):
    Path("mine.py").write_text(PART.format(constructor, forward))
    return {"imports": "mine.py", "model__feed_forward": "mine"}


@pytest.mark.parametrize(
    ("forward", "constructor", "words"),
    [
        ("return x - x.mean(1, keepdim=True)", "pass", "not causal"),
        ("return x + self.gate * x.roll(-1, 1).detach()", "pass", "not causal"),
        ("return x if self.training else x.flip(1)", "pass", "not causal"),
        ("return x.flip(1) if self.training else x", "pass", "not causal"),
        ("return x.unflatten(1, (-1, 2)).mean(2).repeat_interleave(2, 1)", "pass", "not causal"),
        ("return self.norm(x.mT).mT", "self.norm = nn.GroupNorm(4, 32)", "not causal"),
        ("return x - x.mean(0)", "pass", "mixes the sequences"),
        ("return self.norm(x.mT).mT", "self.norm = nn.BatchNorm1d(32)", "norm.running_mean"),
        (MEAN + "return x - self.mean", "self.register_buffer('mean', torch.zeros(32))", ".mean"),
        (
            MEAN + "return x if self.training else x - self.mean",
            "self.mean = torch.zeros(32)",
            ".mean",
        ),
        ("self.n += 1; return x * self.n", "self.n = 0", "the counter"),
        ("return x * torch.rand((), generator=self.g)", "self.g = torch.Generator()", "each time"),
        ("self.n += 1; return x * (1 + (self.n > 5000))", "self.n = 0", "the counter"),
        (CAPACITY, "pass", "depends on later"),
        ("self.gate.data += 1; return x", "pass", "changes the parameter"),
        ("return x, x.sum()", "pass", "returns a tuple"),
        ("return x[..., :1]", "pass", "returns (2, 16, 1)"),
    ],
)
def test_a_part_whose_results_could_not_be_believed_is_refused(forward, constructor, words):
    train("run", **write_part(forward, constructor)).refused("model.feed_forward mine", words)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("forward", "constructor"),
    [
        ("return x.cumsum(1)", "pass"),
        ("self.n += 1; return x", "self.n = 0"),
        ("return self.w(x)", "self.w = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))"),
        ("return self.w(x)", "self.w = nn.utils.parametrizations.orthogonal(nn.Linear(32, 32))"),
        ("self.last = x.detach(); return x", "pass"),
        ("self.c = torch.arange(x.size(1))[:, None]; return x / (1 + self.c)", "pass"),
        (
            "k = x[..., 0] > 0; return x.index_put((k,), self.drop(self.out(x[k])))",
            "self.drop = nn.Dropout()",
        ),
    ],
)
def test_one_that_only_looks_suspect_is_not(forward, constructor):
    train("run", "--stop-after", 1, **write_part(forward, constructor)).ok()


def test_a_leak_that_only_training_opens_costs_the_run_its_test_loss():
    counter = "self.register_buffer('passes', torch.zeros(()))"
    leak = "self.passes += 1; return self.out(x) + x.roll(-1, 1) * (self.passes > 15)"
    train("run", **write_part(leak, counter)).refused("no test loss", "not causal")
    assert not Path("run/report.json").exists()


OPTIMIZER = """
import random, torch, gpt

@gpt.register("optimizer", "mine")
class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, dict(lr=lr))
        self.rng, self.t = random.Random(0), 0

    def step(self):
        self.t += 1
        self.late = random.Random(0) if self.t > 9 else None
        for group in self.param_groups:
            for p in group["params"]:
                p -= {} * p.grad

gpt.register("optimizer", "lbfgs")(torch.optim.LBFGS)
gpt.register("schedule", "drifting")(lambda config: lambda step, steps: random.random())
gpt.register("norm", "no_eps")(lambda width, power=1.0: torch.nn.Identity())
"""


@pytest.mark.parametrize(
    ("rate", "setting", "words"),
    [
        ("0.1", "train.optimizer=mine", "ignores its groups' `lr`"),
        ("group['lr'] * self.rng.random()", "train.optimizer=mine", "checkpoint cannot hold"),
        ("1", "train.schedule=drifting", "from the step alone"),
        ("1", "model.norm_type=no_eps", "(width, eps)"),
    ],
)
def test_so_is_an_optimizer_or_a_schedule_that_cannot_work(rate, setting, words):
    Path("mine.py").write_text(OPTIMIZER.format(rate))
    train("run", "--set", setting, imports="mine.py").refused(words)


def test_state_that_appears_late_and_cannot_be_saved_stops_a_resume():
    Path("mine.py").write_text(OPTIMIZER.format("group['lr']"))
    settings = {"imports": "mine.py", "train__optimizer": "mine"}
    train("run", "--stop-after", 12, **settings).ok()
    train("run", **settings).refused("had a Random", "cannot resume")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import gpt\ngpt.register('nrom', 'a')", ["Did you mean norm?"]),
        ("import gpt\ngpt.register('norm', 'lp')(print)", ["Two parts", "lp"]),
        ("#" * 2**20 + "\n", ["over the limit"]),
    ],
    ids=["kind", "twice", "large"],
)
def test_a_bad_file_gets_one_message(text, words):
    Path("mine.py").write_text(text)
    train("run", imports="mine.py").refused(*words)


@pytest.mark.parametrize(
    "where", [("return 1 / 0",), ("return x", "open('nowhere')"), ("return self.out(x[..., :3])",)]
)
def test_an_error_in_a_part_shows_the_users_traceback_alone(where):
    said = train("run", **write_part(*where)).ok(2).err
    assert said.count("Traceback") == 1
    assert where[-1] in said
    assert "gpt/training" not in said


def test_a_syntax_error_shows_its_line():
    said = train("run", **write_part("return x +")).ok(2).err
    assert all(words in said for words in ('mine.py", line 13', "return x +", "SyntaxError"))


def test_under_torchrun_the_traceback_comes_once():
    settings = write_part("return x if len(x) < 3 else 1 / 0")  # not until the first step
    said = torchrun(ROOT / "ddp_train.py", *train_args("run", **settings)[1:]).wait().err
    assert said.count("ZeroDivisionError") == 1
