"""No setting is dropped in silence, and a study lists what else a new part changes."""

import json
from pathlib import Path

import pytest
import torch
from support.processes import gptlab, run_ranks
from support.runs import assert_close_runs, assert_same_run, train, train_args

import gpt

PARTS = """
import torch, gpt
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

@gpt.register("attention", "textbook")
class Textbook(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.n_heads
        self.qkv = nn.Linear(config.emb_dim, 3 * config.emb_dim, bias=False)
        self.out = nn.Linear(config.emb_dim, config.emb_dim, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

@gpt.register("block", "derived")
class Derived(gpt.Block):
    def forward(self, x, context):
        return x + self.attention(self.attention_norm(x), context) + self.feed_forward(x)

@gpt.register("block", "no_attention")
def no_attention(config):
    return nn.Sequential(gpt.make("feed_forward", config))

@gpt.register("optimizer", "signs")
class Signs(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * p.grad.sign()

@gpt.register("feed_forward", "normed")
class Normed(gpt.FeedForward):
    def __init__(self, config, old: bool = False):
        super().__init__(config)
        norm = nn.utils.weight_norm if old else nn.utils.parametrizations.weight_norm
        self.up, self.out = norm(self.up), norm(self.out)

@gpt.register("feed_forward", "recomputed")
class Recomputed(gpt.FeedForward):
    def __init__(self, config, reentrant: bool = True):
        super().__init__(config)
        self.reentrant = reentrant

    def inner(self, x):
        gpt.add_loss("size", x.square().mean())
        return super().forward(F.dropout(x, 0.1, self.training))

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=True) if self.reentrant else self.inner(x)
"""
PARTS += """
gpt.register("optimizer", "sgd")(torch.optim.SGD)
gpt.register("schedule", "flat")(lambda config: lambda step, steps: 1)
"""


@pytest.fixture(autouse=True)
def parts(workspace):
    Path("parts.py").write_text(PARTS)
    with Path("tiny.yaml").open("a") as config:
        config.write("imports: [parts.py]\n")


@pytest.mark.parametrize(
    ("part", "setting"),
    [
        ("model.attention=textbook", "model.qk_norm=true"),
        ("model.attention=textbook", "model.n_kv_heads=1"),
        ("model.attention=textbook", "model.qkv_bias=true"),
        ("model.block=derived", "model.norm_placement=peri"),
        ("model.block=no_attention", "model.qk_norm=true"),
        ("model.block=no_attention", "model.attention.scale=2"),
        ("train.optimizer=signs", "train.weight_decay=0.1"),
        ("train.optimizer=sgd", "train.adam_beta2=0.95"),
        ("train.schedule=flat", "train.final_lr_fraction=0"),
        ("model.positions=learned", "model.rotary_base=500"),
        ("train.optimizer=adamw", "train.muon_learning_rate=0.1"),
        ("train.schedule=cosine", "train.decay_fraction=0.2"),
    ],
)
def test_a_setting_that_nothing_reads_stops_the_run(part, setting):
    key = ".".join(setting.partition("=")[0].split(".")[:2])
    for words in ([], ["--dry-run"]):
        train("run", "--set", part, "--set", setting, *words).refused(key, part.replace("=", " "))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"model__block": "derived", "model__qk_norm": True, "model__n_kv_heads": 1},
        {"model__attention": "textbook", "model__n_kv_heads": 2, "model__bias": False},
        {"train__optimizer": "sgd", "train__weight_decay": 0.1, "train__head_learning_rate": 1},
        {"train__optimizer": "signs", "train__weight_decay": 0},
    ],
)
def test_one_that_is_followed_does_not(settings):
    train("run", "--dry-run", **settings).ok()


def test_a_shipped_part_may_be_swapped_under_its_settings():
    Path("muon.yaml").write_text("extends: tiny\ntrain: {optimizer: muon, muon_momentum: 0.5}")
    gptlab("train", "muon", "datasets", "--set=train.optimizer=adamw", "--run-dir=run").ok()
    gptlab("train", "run/config.yaml", "datasets", "--run-dir=again").ok()
    assert_same_run("run", "again")


def test_a_study_refuses_it_too_and_lists_what_else_a_part_changes(started):
    text = "base: tiny\nbaseline: a\narms: {a: {}, b: {model.attention: textbook}}\nseeds: [1]\n"
    Path("s.yaml").write_text(text + "set: {model.qk_norm: true}")
    gptlab("study", "s", "datasets").refused("Arm b", "model.qk_norm", "textbook")
    assert not started

    Path("s.yaml").write_text(text + "set: {train.optimizer: muon, model.drop_rate: 0.1}")
    assert "gives Muon" in gptlab("study", "s", "datasets").ok().err
    arms = json.loads(Path("studies/s/study.json").read_text())["arms"]
    assert arms["a"]["side_effects"] == []
    assert [effect.partition(". If")[0] for effect in arms["b"]["side_effects"]] == [
        "model.attention textbook ignores model.bias (True), model.drop_rate (0.1)",
        "model.attention textbook has no biases",
        "model.attention textbook gives Muon 4 matrices in place of 8",
        "the model has 64 fewer parameters",
    ]
    assert "4 matrices in place of 8" in Path("studies/s/report.md").read_text()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("start", [{"model__init": "gpt2"}, {"model__zero_init": True}])
def test_a_layer_under_weight_norm_starts_as_a_plain_one_would(old, start):
    train("plain", "--stop-after", 0, **start).ok()
    train(
        "run", "--stop-after", 0, model__feed_forward=f"{{name: normed, old: {old}}}", **start
    ).ok()
    plain, normed = (gpt.load(run).model for run in ("plain", "run"))
    ids = torch.arange(16)[None]
    torch.testing.assert_close(normed(ids), plain(ids))
    train(
        "run", "--stop-after", 2, model__feed_forward=f"{{name: normed, old: {old}}}", **start
    ).ok()
    assert all(tensor.isfinite().all() for tensor in gpt.load("run").model.parameters())


def test_reentrant_checkpointing_trains_as_the_plain_code_does():
    settings = {"train__probe_interval": 5, "train__microbatch_size": 4}
    train("plain", model__feed_forward="{name: recomputed, reentrant: false}", **settings).ok()
    run_ranks(2, *train_args("run", model__feed_forward="recomputed", **settings))
    assert_close_runs("run", "plain", 1e-5)


def test_a_part_may_have_a_name_that_gptlab_ships():
    Path("parts.py").write_text(
        PARTS.replace('"textbook"', '"softmax"').replace('"signs"', '"muon"')
    )
    assert "is your part" in train("run", train__optimizer="muon").ok().err
    Path("parts.py").write_text(PARTS)
    train("plain", model__attention="textbook", train__optimizer="signs").ok()
    gptlab("export", "run", "--out", "out").ok()
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("imports: [parts.py]", ""))
    train("child", "--stop-after", 0, train__init_from="run").ok()
    ids = torch.arange(16)[None]
    for name in ("run", "out", "child"):
        assert torch.equal(gpt.load(name).model(ids), gpt.load("plain").model(ids))
