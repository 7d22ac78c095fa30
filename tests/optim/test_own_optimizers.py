"""Optimizers as they are published: with modes, further calls, collectives and shards."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.processes import gptlab, run_ranks
from support.runs import assert_close_runs, assert_same_run, metrics, report, train, train_args

import gpt

OPTIMIZERS = '''
import torch, gpt
from torch import distributed as dist

gpt.register("optimizer", "sgd")(torch.optim.SGD)

@gpt.register("optimizer", "averaged")
class Averaged(torch.optim.SGD):
    """Trains as SGD does, and is evaluated at the mean of its iterates."""

    def __init__(self, params, lr, limit: float = float("inf")):
        super().__init__(params, lr)
        self.is_training, self.count = False, 0

    def _weights(self):
        return [p for group in self.param_groups for p in group["params"]]

    @torch.no_grad()
    def step(self):
        assert self.is_training
        super().step()
        self.count += 1
        for p in self._weights():
            mean = self.state[p].setdefault("mean", p.clone())
            mean += (p - mean) / self.count

    def _swap(self):
        for p in self._weights():
            if "mean" in self.state[p]:
                # The way back rounds, as a schedule-free optimizer's does.
                p.data, self.state[p]["mean"] = self.state[p]["mean"], p.data
                p.data = p.data * (1 if self.is_training else 1 + 1e-6)

    def train(self):
        if not self.is_training:
            self._swap()
        self.is_training = True

    def eval(self):
        if self.is_training:
            self._swap()
        self.is_training = False

@gpt.register("optimizer", "sharded")
class Sharded(torch.optim.Optimizer):
    """SGD with momentum, of which each rank keeps and computes its share."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for number, p in enumerate(group["params"]):
                if number % self.size == self.rank:
                    momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                    p.sub_(momentum.mul_(0.9).add_(p.grad), alpha=group["lr"])
                dist.broadcast(p, number % self.size)

@gpt.register("optimizer", "anchored")
class Anchored(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.size = sum(p.norm().item() for p in self.param_groups[0]["params"])

    def step(self):
        self.param_groups[0]["lr"] *= 100 / self.size
        super().step()

    def describe(self):
        return self.size

@gpt.register("optimizer", "curved")
class Curved(torch.optim.SGD):
    def update_hessian(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["hessian"] = p.grad.square()

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad /= 1 + self.state[p].get("hessian", 0)
        super().step()

@gpt.register("optimizer", "curved_alone")
class CurvedAlone(Curved):
    def step(self):
        self.update_hessian()
        super().step()
'''


@pytest.fixture(autouse=True)
def optimizers(workspace):
    Path("optimizers.py").write_text(OPTIMIZERS)
    with Path("tiny.yaml").open("a") as config:
        config.write("imports: [optimizers.py]\n")


def weights(run, step):
    return load_file(f"{run}/checkpoints/step-{step:08}/model.safetensors")


def test_an_optimizer_with_modes_is_validated_tested_and_saved_in_its_eval_mode():
    short = {"train__tokens": 512, "train__learning_rate": 0.5, "train__weight_decay": 0}
    train(
        "plain",
        train__optimizer="sgd",
        train__keep_steps="[1, 2, 3]",
        **short,
    ).ok()
    train("run", train__optimizer="averaged", train__checkpoint_interval=1, **short).ok()
    assert metrics("run", "loss") == metrics("plain", "loss")  # validation leaves no trace

    iterates = [weights("plain", step) for step in (1, 2, 3, 4)]
    for name, tensor in weights("run", 4).items():
        torch.testing.assert_close(tensor, sum(each[name] for each in iterates) / 4)
    found = gpt.evaluate("run", "datasets/tiny", like="run").test_loss
    assert found == report("run")["test_loss"] != report("plain")["test_loss"]
    validation = gpt.evaluate("run", "datasets/tiny", start=0, tokens=512).test_loss
    assert validation == report("run")["val_loss"]


@pytest.mark.parametrize("name", ["averaged", "anchored"])
def test_it_resumes_exactly(name):
    chosen = {"train__optimizer": name, "model__init": "gpt2"}
    train("unbroken", **chosen).ok()
    train("run", "--stop-after", 7, **chosen).ok()
    train("run", **chosen).ok()
    assert_same_run("run", "unbroken")


def test_an_infinite_default_is_no_obstacle_to_a_study_and_may_be_spelt_out(started):
    arms = "{a: {train.optimizer: averaged}, b: {train.optimizer: {name: averaged, limit: .inf}}}"
    Path("s.yaml").write_text(f"base: tiny\nbaseline: a\narms: {arms}\nseeds: [1]")
    for _ in range(2):
        gptlab("study", "s", "datasets").ok()
    assert len(started) == 2


def test_one_that_shards_its_state_over_the_ranks_trains_and_resumes():
    chosen = {"train__optimizer": "sharded", "train__learning_rate": 0.05}
    plain = {"train__optimizer": "{name: sgd, momentum: 0.9}", "train__weight_decay": 0}
    train("plain", **chosen | plain).ok()
    train("alone", **chosen).ok()
    assert not torch.distributed.is_initialized()
    run_ranks(2, *train_args("run", "--stop-after", 7, **chosen))
    train("run", **chosen).refused("--nproc_per_node=2")
    run_ranks(2, *train_args("run", **chosen))
    for run in ("alone", "run"):
        assert_close_runs(run, "plain", 1e-5)


def test_a_further_call_that_nobody_makes_is_refused_by_name():
    train("run", train__optimizer="curved").refused("curved", "update_hessian")
    assert not Path("run").exists()
    train("run", "--stop-after", 1, train__optimizer="curved_alone").ok()
