"""A part or a file that cannot work is refused with one message that names it."""

from pathlib import Path

import pytest
from support.processes import ROOT, torchrun
from support.runs import train, train_args

pytestmark = pytest.mark.usefixtures("zoo")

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
def test_a_part_that_only_looks_suspect_trains(forward, constructor):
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
def test_an_optimizer_or_a_schedule_that_cannot_work_is_refused(rate, setting, words):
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
