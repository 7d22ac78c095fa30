"""A compiler's fault is not a result. The faults are planted in the graphs that training runs."""

import functools
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import gptlab, run_ranks, wait_until
from support.reference import random_ids
from support.runs import (
    assert_close_runs,
    assert_same_run,
    metrics,
    report,
    saved_steps,
    train,
    train_args,
    write_dataset,
)
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config as inductor_config

from gpt.config import load_config
from gpt.data import dataset
from gpt.data.batches import Batch
from gpt.model.build import build_model
from gpt.model.registry import REGISTRY
from gpt.training import compile_check, startup
from gpt.training.devices import cpu
from gpt.training.devices.world import join_world
from gpt.training.spec import RunSpec
from gpt.training.trainer import Trainer

SMALL = {"model__n_layers": 1, "train__microbatch_size": 4}
POSITIONS = (16, 32)  # the shape of position_embedding.weight, and of no other gradient


def compile_with(change, patch=setattr):
    """Make `auto` compile on the CPU, to graphs whose gradients go through `change`."""

    def backward(graph, _):
        return make_boxed_func(lambda *args: [g if g is None else change(g) for g in graph(*args)])

    backend = aot_autograd(fw_compiler=lambda g, _: make_boxed_func(g), bw_compiler=backward)
    compiler = functools.partial(torch.compile, backend=backend)
    torch._dynamo.reset()
    patch(torch, "compile", lambda function, options, **rest: compiler(function, **rest))
    patch(cpu, "seconds_saved_by_compiling", lambda *_: 1)


@pytest.fixture
def plant(monkeypatch):
    yield lambda change: compile_with(change, monkeypatch.setattr)
    torch._dynamo.reset()


def scaling_positions(factor):
    return lambda gradient: gradient * factor if gradient.shape == POSITIONS else gradient


@pytest.mark.parametrize(
    ("factor", "words"), [(1.1, "is off by 10%"), (torch.nan, "is not finite")]
)
def test_a_miscompile_stops_true_and_makes_auto_train_eagerly(plant, factor, words):
    train("eager", **SMALL).ok()
    plant(scaling_positions(factor))
    reason = f"gradient of position_embedding.weight {words}"
    train("run", **SMALL, train__compile=True).refused(reason, "train.compile=false")
    assert not Path("run/metrics.jsonl").exists()

    assert reason in train("run", **SMALL).ok().err
    assert not report("run")["compiled"]
    assert reason in report("run")["notes"][0]
    assert reason in Path("run/report.md").read_text()
    assert_same_run("run", "eager")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gradient_that_starts_at_zero_is_checked_too(plant, precision):
    plant(lambda gradient: gradient * 1.2 if gradient.shape == (96, 32) else gradient)
    settings = SMALL | {"model__zero_init": True, "train__precision": precision}
    train("run", **settings, train__compile=True).refused("blocks.0.attention.qkv.weight")


@pytest.mark.parametrize("start", ["resume", "init_from", "branch_from"])
def test_it_is_as_sharp_on_trained_weights_as_at_step_one(plant, start):
    """The model learns this text by heart, after which its gradients are mostly rounding."""
    tokens = np.arange(40_000) % 7
    settings = SMALL | write_dataset("cycle", tokens, tokens[1:4000])
    settings |= {"train__precision": "bf16", "train__tokens": 128 * 200}
    settings |= {"train__learning_rate": 0.02, "train__checkpoint_interval": 200}
    train("parent", "--stop-after", 190, **settings).ok()
    plant(scaling_positions(1.04))
    if start != "resume":
        settings[f"train__{start}"] = "parent"
    folder = "parent" if start == "resume" else "child"
    train(folder, **settings, train__compile=True).refused("position_embedding.weight is off by 4%")


def test_no_rounding_excuses_a_gradient_of_zeros(plant, monkeypatch):
    def nearly_the_whole_gradient(trainer, batch, scale, eager):
        return {name: 0.9 * gradient.norm().item() for name, gradient in eager.items()}

    monkeypatch.setattr(compile_check, "_rounding_errors", nearly_the_whole_gradient)
    plant(scaling_positions(0))
    train("run", **SMALL, train__compile=True).refused("position_embedding.weight is off by 100%")


@pytest.mark.slow
def test_a_part_whose_gradient_inductor_reads_too_early_still_trains_rightly(zoo, monkeypatch):
    """torch 2.10 can move a read of an index's gradient ahead of the kernel that writes it."""
    source = Path("zoo.py").read_text()
    early = source.replace(" * self.kernel.sum((0, 1))", "")
    early = early.replace("+ self.frozen)", "+ self.frozen + self.kernel.sum((0, 1)))")
    Path("zoo.py").write_text(early.replace("x.index_select(-1, self.order)", "x[..., self.order]"))
    settings = {
        "model__feed_forward": "oddities",
        "model__n_layers": 1,
        "train__microbatch_size": 2,
    }
    train("eager", **settings).ok()
    monkeypatch.setattr(cpu, "seconds_saved_by_compiling", lambda *_: 1)
    assert "Compiling" in train("run", **settings).ok().err
    assert_close_runs("run", "eager", 1e-3)


def slow_download():
    """The data comes only once the compiler has been at work."""
    compile_with(lambda gradient: Path("compiled").touch() or gradient)
    startup.HEAD_START_SECONDS = 0.01

    def download(name, folder):
        wait_until(Path("compiled").exists)
        shutil.copytree("datasets/tiny", folder)

    dataset.download = download


def test_ranks_compile_while_the_data_arrives_and_it_changes_no_result():
    settings = SMALL | {"data__dataset": "me/tokens", "model__drop_rate": 0.1}
    said = [
        run_ranks(2, *train_args(run, **settings), before=slow_download).err
        for run in ("first", "second")
    ]
    assert ["while the data arrives" in err for err in said] == [True, False]
    assert_same_run("first", "second")


def test_a_wrong_name_of_a_dataset_is_refused_before_compiling(plant):
    plant(lambda gradient: gradient)
    assert "Compiling" not in train("run", data__dataset="nowhere").refused("nowhere").err


@pytest.mark.slow
def test_inductors_own_miscompile_is_caught():
    def drop_a_term(graph):  # the norm's backward pass forgets that its scale depends on x
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Scalar):
            if node.args[1] == -0.5:
                node.update_arg(1, 0.0)

    torch._dynamo.reset()
    settings = SMALL | {"model__norm_type": "handrolled_rmsnorm", "train__compile": True}
    with inductor_config.patch(post_grad_custom_pre_pass=drop_a_term):
        train("run", **settings).refused("the compiled gradient of", "is off by")
    torch._dynamo.reset()


def test_a_compiler_that_fails_makes_auto_train_eagerly(plant, monkeypatch):
    plant(None)
    compiler = functools.partial(torch._dynamo.optimize, lambda *_: 1 / 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiler()(function))
    assert "torch.compile failed" in train("run", **SMALL).ok().err
    gptlab("export", "run", "--out", "out").ok()
    assert "torch.compile failed" not in Path("out/README.md").read_text()  # it may hold paths


def miscompile_on_rank_one():
    compile_with(scaling_positions(2 if os.environ["RANK"] == "1" else 1))


def test_one_ranks_miscompile_makes_all_train_eagerly():
    run_ranks(2, *train_args("eager", **SMALL))
    run_ranks(2, *train_args("run", **SMALL), before=miscompile_on_rank_one)
    assert "off by 100%" in report("run")["notes"][0]
    assert_same_run("run", "eager")


COUNTING_NORM = """
import torch, gpt

@gpt.register("norm", "counting")
class CountingNorm(torch.nn.LayerNorm):
    def __init__(self, width, eps):
        super().__init__(width, eps)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)
"""


def test_the_check_changes_no_result(plant, monkeypatch):
    plant(lambda gradient: gradient)
    Path("norm.py").write_text(COUNTING_NORM)
    settings = SMALL | {"model__drop_rate": 0.1, "model__zero_init": True}
    settings |= {"model__norm_type": "counting", "imports": "norm.py"}
    train("checked", **settings).ok()
    assert report("checked")["compiled"]
    monkeypatch.setattr(compile_check, "check_gradients", lambda *_, **__: None)
    train("unchecked", **settings).ok()
    assert_same_run("checked", "unchecked")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("norm", REGISTRY["norm"])
def test_rounding_does_not_trip_it(norm, precision, monkeypatch):
    """The other side is as far from the eager step as rounding can take it: all in fp32."""
    rng = random.Random(f"{norm} {precision}")
    settings = [f"model.norm_type={norm}", f"train.precision={precision}", "model.n_layers=6"]
    settings += [
        f"model.{key}={rng.random() < 0.5}" for key in ("qk_norm", "qkv_bias", "zero_init")
    ]
    settings += [f"model.init={rng.choice(['gpt2', 'pytorch'])}"]
    config = load_config("tiny", settings)
    with join_world(config.train) as world:
        trainer = Trainer(build_model(config.model, rng.randrange(99)), RunSpec(config), world)
        trainer.objective.dtype = torch.float32
        trainer.objective.forward = torch.autocast("cpu", enabled=False)(trainer.objective.forward)
        distances, seen = compile_check._distances, []
        monkeypatch.setattr(
            compile_check, "_distances", lambda *both: seen.append(distances(*both)) or seen[-1]
        )
        compile_check.check_gradients(trainer, Batch.from_sequences(random_ids(8, 17)))
    assert max(seen[0].values()) > 0


def nan_from_call(first, every=1):
    """A fault that the check at the start cannot see."""
    calls = iter(range(10**6))

    def change(gradient):
        if gradient.shape != POSITIONS:
            return gradient
        call = next(calls)
        return gradient * torch.nan if call >= first and call % every == 0 else gradient

    return change


LATE = {"model__n_layers": 1, "train__tokens": 128 * 80}


@pytest.mark.parametrize(
    ("every", "settings"),
    [(1, {}), (1, {"train__divergence_patience": 2}), (7, {}), (1, {"train__precision": "fp16"})],
)
def test_a_later_fault_is_no_divergence_and_its_steps_are_done_again(plant, every, settings):
    plant(nan_from_call(25, every))
    assert "Resuming from step" in train("run", **LATE, **settings).ok().err
    facts = report("run")
    assert (facts["status"], facts["skipped_steps"], facts["compiled"]) == ("completed", 0, False)
    assert "the compiled gradient was not finite, and the eager one is" in facts["notes"][0]
    assert metrics("run", "step") == list(range(1, 81))


def test_a_later_fault_stops_true_and_the_remedy_works(plant):
    plant(nan_from_call(25))
    train("run", **LATE, train__compile=True).refused("not finite", "train.compile=false")
    assert saved_steps("run") == [10, 20]
    assert not Path("run/report.json").exists()
    train("run", **LATE, train__compile=False).ok()
    assert report("run")["skipped_steps"] == 0


def test_a_compiled_run_that_really_diverges_is_still_called_so(plant):
    plant(lambda gradient: gradient)
    settings = {"model__norm_type": "no_norm", "train__learning_rate": 1e9, "train__compile": True}
    train("run", **LATE, **settings).ok(3)
    assert report("run")["compiled"]
    assert report("run")["skipped_steps"] >= 20
