"""What later features build on: callbacks, targets that are not scored, and a loss of one's own."""

from pathlib import Path

import pytest
import torch
from support.reference import random_ids, random_model
from support.runs import assert_same_run, metrics, report, resolved, train
from torch.nn import functional as F

from gpt.data.batches import IGNORE_INDEX, Batch
from gpt.model.objective import Objective, cross_entropies
from gpt.model.transformer import GPT
from gpt.optim.schedule import Schedule
from gpt.parts.checks import tested
from gpt.parts.provenance import PACKAGE
from gpt.training import run
from gpt.training.callbacks import Callback


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize(
    ("dtype", "chunk", "tolerance"),
    [(torch.float32, 0, 1e-5), (torch.float32, 7, 1e-5), (torch.bfloat16, 7, 0.03)],
)
def test_the_fused_loss_ignores_targets_as_pytorchs_does(dtype, chunk, tolerance, cap):
    model, ids = random_model(logit_cap=cap), random_ids(3, 17)
    is_ignored = torch.rand(3, 16, generator=torch.Generator().manual_seed(0)) < 0.5
    is_ignored[0] = True  # whole chunks too
    targets = ids[:, 1:].masked_fill(is_ignored, IGNORE_INDEX)
    batch = Batch(ids[:, :-1], targets, int((~is_ignored).sum()))

    loss, _ = Objective(model, dtype, chunk)(batch, torch.tensor(1 / batch.target_count))
    each = F.cross_entropy(model(batch.inputs).mT, targets, reduction="none")
    wanted = F.cross_entropy(model(batch.inputs).mT, targets)
    assert loss.item() == pytest.approx(wanted.item(), rel=tolerance)
    gradients = (torch.autograd.grad(x, list(model.parameters())) for x in (loss, wanted))
    for ours, theirs in zip(*gradients):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-7
    torch.testing.assert_close(cross_entropies(model, batch, torch.float32), each.flatten())


def test_an_added_loss_counts_once_for_each_scored_token():
    model, ids = random_model(feed_forward="mixture").train(), random_ids(2, 17)
    targets = ids[:, 1:].masked_fill(torch.arange(16) < 12, IGNORE_INDEX)
    total, scalars = Objective(model)(Batch(ids[:, :-1], targets, 8), torch.tensor(1 / 8))
    torch.testing.assert_close(total, scalars["loss"] + scalars["added_losses/balance"])


def test_the_schedule_gives_each_step_its_batch():
    schedule = Schedule.of(resolved("tiny"))
    assert schedule.at(3)[2:] == (8, 16, 3 * 8 * 16)  # batch size, first sequence, tokens so far


class Averager(Callback):
    def __init__(self, weight):
        self.weight, self.total, self.synced = weight, None, []

    def next_sync_step(self, step):
        return 13 if step < 13 else None

    def after_step(self, trainer, step):
        term = self.weight * trainer.model.final_norm.weight.detach()
        self.total = term if self.total is None else self.total + term

    def after_sync(self, trainer, metrics):
        self.synced.append(metrics[-1].step)

    def state_dict(self):
        return {"total": self.total.clone()} if self.total is not None else {}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_a_callback_gets_its_syncs_and_its_state_back(monkeypatch):
    made, usual = [], run._callbacks

    def with_ours(*arguments):
        made.append([Averager(1), Averager(2)])
        return [*usual(*arguments), *made[-1]]

    monkeypatch.setattr(run, "_callbacks", with_ours)
    train("unbroken").ok()
    train("run", "--stop-after", 7).ok()
    train("run").ok()
    unbroken, _, resumed = made
    assert 13 in unbroken[0].synced
    assert all(torch.equal(one.total, other.total) for one, other in zip(resumed, unbroken))
    assert unbroken[1].total.mean() == pytest.approx(40, abs=2)


LOSSES = """
import torch, gpt

@gpt.register("loss", "z")
class ZLoss:
    def __init__(self, config, weight: float = 0.1):
        self.weight = weight

    def __call__(self, prediction, batch, scale):
        z = prediction.logits().float().logsumexp(-1)
        return prediction.cross_entropy + scale * self.weight * z.square().sum()

@gpt.register("loss", "annealed")
class Annealed(ZLoss):
    calls = 0

    def __call__(self, *arguments):
        self.calls += 1
        self.weight = 0.1 if self.calls > 1000 else 0
        return super().__call__(*arguments)

@gpt.register("loss", "unscaled")
def unscaled(config):
    return lambda prediction, batch, scale: prediction.logits().square().mean()
"""


def test_a_loss_of_ones_own_is_minimised_and_the_cross_entropy_reported():
    Path("losses.py").write_text(LOSSES)
    own = {"imports": "losses.py"}
    train("plain").ok()
    train("zero", train__loss="{name: z, weight: 0}", **own).ok()
    train("run", train__loss="z", **own).ok()
    train("halves", train__loss="z", train__microbatch_size=4, **own).ok()
    assert_same_run("zero", "plain")
    assert metrics("run", "loss")[0] == metrics("plain", "loss")[0]
    assert metrics("run", "grad_norm")[0] != metrics("plain", "grad_norm")[0]
    assert report("halves")["test_loss"] == pytest.approx(report("run")["test_loss"], abs=1e-5)
    train("bad", train__loss="unscaled", **own).refused("train.loss unscaled", "scale")
    train("bad", train__loss="annealed", **own).refused("train.loss annealed", "attribute")


def test_the_tested_digest_is_that_of_the_model_code():
    """Once the tests of an edit to gpt/model/ pass, put the new digest in checks/tested.py."""
    assert tested.model_code_digest() == tested.TESTED_DIGEST


def test_shipped_parts_are_tried_out_only_once_they_are_edited(monkeypatch):
    built, build = [], GPT.__init__

    def counted(self, *arguments):
        build(self, *arguments)
        built.append(self.device.type)

    monkeypatch.setattr(GPT, "__init__", counted)
    monkeypatch.setattr(tested, "TESTED_DIGEST", tested.model_code_digest())
    train("run", "--stop-after", 1, model__feed_forward="mixture").ok()
    assert built.count("cpu") == 1
    monkeypatch.setitem(PACKAGE, "gpt/model/mine.py", b"# mine")
    train("edited", "--stop-after", 1, model__feed_forward="mixture").ok()
    assert built.count("cpu") > 2
