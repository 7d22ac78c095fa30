"""`auto` on a CPU: bf16 where that is faster, and never a change in the middle of an experiment."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import studies
from support.processes import gptlab, run_ranks
from support.runs import (
    assert_close_runs,
    assert_same_run,
    metrics,
    report,
    strict_json,
    train,
    train_args,
)

from gpt.config import load_config
from gpt.optim.schedule import Schedule
from gpt.study.cpu_mode import study_mode
from gpt.study.design import load_study
from gpt.study.trial_store import TrialStore
from gpt.training.devices import cpu


def as_if(has_bf16, patch=setattr):
    """A CPU with or without bf16, on which even tiny.yaml would gain from it."""
    patch(cpu, "has_bf16", lambda: has_bf16)
    patch(cpu, "BF16_FLOPS_PER_STEP", 0)


@pytest.fixture
def machine(monkeypatch):
    return lambda has_bf16: as_if(has_bf16, monkeypatch.setattr)


@pytest.mark.parametrize(
    ("name", "tokens", "has_bf16", "precision", "compiled"),
    [
        ("tiny", 2560, True, "fp32", False),
        ("quickstart", 512_000, True, "bf16", False),
        ("quickstart", 512_000, False, "fp32", False),
        ("quickstart", 1e7, True, "bf16", True),
        ("cpu-small", 1e6, True, "bf16", False),
        ("cpu-small", 1e7, False, "fp32", True),
    ],
)
def test_auto_takes_what_pays(name, tokens, has_bf16, precision, compiled, monkeypatch):
    monkeypatch.setattr(cpu, "has_bf16", lambda: has_bf16)
    plan = Schedule.of(load_config(name, [f"train.tokens={tokens}"]))
    assert cpu.fastest_mode(plan, cores=2) == cpu.CpuMode(precision, compiled)


def test_it_trains_in_bf16_and_any_machine_repeats_its_test_loss(machine):
    machine(has_bf16=True)
    train("auto").ok()
    train("bf16", train__precision="bf16").ok()
    train("fp32", train__precision="fp32").ok()
    assert (report("auto")["precision"], report("auto")["test_precision"]) == ("bf16", "fp32")
    assert_same_run("auto", "bf16")
    assert metrics("auto", "loss") != metrics("fp32", "loss")
    gptlab("export", "auto", "--out", "out").ok()
    assert "datasets --set train.precision=bf16" in Path("out/README.md").read_text()
    assert_close_runs("auto", "fp32", 0.01)

    machine(has_bf16=False)
    for options in ([], ["--precision=fp32"]):
        found = strict_json(gptlab("eval", "auto", "datasets/tiny", "--json", *options).ok().out)
        assert found["test_loss"] == report("auto")["test_loss"]


def forget_the_precision(run):
    """As in format 2."""
    for path in Path(run).glob("checkpoints/step-*/checkpoint.json"):
        manifest = json.loads(path.read_text())
        del manifest["precision"]
        path.write_text(json.dumps(manifest | {"format": 2}))


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_that_began_in_fp32_resumes_and_branches_in_fp32(machine, is_old):
    machine(has_bf16=False)
    train("unbroken").ok()
    train("run", "--stop-after", 10).ok()
    Path("run/report.json").unlink()  # as after a kill
    if is_old:
        forget_the_precision("run")
    machine(has_bf16=True)
    train("branch", train__branch_from="run").ok()
    train("run").ok()
    assert_same_run("run", "unbroken")
    assert_same_run("branch", "unbroken")


def test_a_run_in_bf16_resumes_to_the_same_bytes_or_says_that_it_cannot(machine):
    machine(has_bf16=True)
    train("unbroken").ok()
    for run in ("run", "moved"):
        train(run, "--stop-after", 7).ok()
    train("run").ok()
    assert_same_run("run", "unbroken")

    machine(has_bf16=False)
    assert "began in bf16" in train("moved").ok().err
    assert report("moved")["precision"] == "fp32"
    assert "began in bf16" in report("moved")["notes"][0]


def test_a_resume_may_spell_out_what_auto_chose(machine):
    machine(has_bf16=False)
    train("unbroken").ok()
    train("run", "--stop-after", 10).ok()
    train("run", train__precision="bf16").refused("train.precision was auto and is now bf16")
    train("run", train__precision="fp32").ok()
    assert_same_run("run", "unbroken")


FP32_PARTS = """
import torch
import gpt

@gpt.register("feed_forward", "blend")
class Blend(gpt.FeedForward):
    def forward(self, x):
        return torch.lerp(x, super().forward(x), 0.5)

@gpt.register("positions", "angles")
class Angles(torch.nn.Module):
    def __init__(self, config, by_matmul: bool = True):
        super().__init__()
        self.rates, self.by_matmul = torch.linspace(0, 1, config.emb_dim)[None], by_matmul

    def forward(self, x, positions):
        column = positions.float()[..., None]
        return x + (column @ self.rates if self.by_matmul else column * self.rates).sin()
"""


@pytest.fixture
def fp32_parts(machine):
    machine(has_bf16=True)
    Path("parts.py").write_text(FP32_PARTS)
    config = Path("tiny.yaml").read_text().replace("context_length: 16", "context_length: 64")
    Path("tiny.yaml").write_text(config + "imports: [parts.py]\n")


@pytest.mark.parametrize(
    ("key", "part", "words"),
    [
        ("model__feed_forward", "blend", "fails in bf16"),
        ("model__positions", "angles", "large constants"),
        ("model__positions", "{name: angles, by_matmul: false}", None),
    ],
)
def test_a_part_that_needs_fp32_gets_it(fp32_parts, key, part, words):
    said = train("auto", **{key: part}).ok().err
    train("explicit", **{key: part}, train__precision="fp32" if words else "bf16").ok()
    assert_same_run("auto", "explicit")
    assert words in said if words else not report("auto")["notes"]


def test_the_dry_run_for_a_gpu_warns_of_such_a_part(fp32_parts):
    settings = {"model__positions": "angles", "train__device": "cuda"}
    assert "large constants" in train("run", "--dry-run", **settings).ok().err
    assert not train("run", "--dry-run", **settings, train__precision="tf32").ok().err


def test_one_arm_that_needs_fp32_decides_for_its_study(fp32_parts, started):
    arms = "{a: {}, b: {model.feed_forward: blend}}"
    studies.write(arms, seeds="[1]")
    assert "in arm b" in studies.study().ok().err
    assert precisions() == {"fp32"}

    shutil.rmtree("out")
    studies.write("{a: {}}", seeds="[1]")
    studies.study().ok()
    studies.write(arms, seeds="[1]")
    studies.study().refused("began in bf16", "in arm b", "--out")


def only_rank_zero_has_bf16():
    as_if(has_bf16=True)
    cpu.has_bf16 = lambda: torch.distributed.get_rank() == 0


def test_ranks_use_bf16_only_if_all_have_it():
    run_ranks(2, *train_args("ranks"), before=only_rank_zero_has_bf16)
    train("alone").ok()
    assert report("ranks")["precision"] == "fp32"
    assert_close_runs("ranks", "alone")


def precisions():
    return {report(path.parent)["precision"] for path in Path("out").glob("runs/*/*/report.json")}


def test_a_study_that_began_in_fp32_stays_in_fp32(machine, started):
    machine(has_bf16=False)
    studies.write(arms="{a: {}}", seeds="[1]")
    studies.study().ok()
    machine(has_bf16=True)
    studies.write(seeds="[1, 2]")
    studies.study().ok()
    assert len(started) == 4
    assert precisions() == {"fp32"}


def test_a_studys_arms_share_one_precision_and_keep_it(machine, started, monkeypatch):
    machine(has_bf16=True)
    small = Schedule.of(load_config("tiny"))
    monkeypatch.setattr(cpu, "BF16_FLOPS_PER_STEP", 1.1 * small.flops / small.steps)
    arms = "{a: {}, b: {model.n_layers: 3}}"
    studies.write(arms, seeds="[1]")
    studies.study().ok()
    assert precisions() == {"bf16"}

    machine(has_bf16=False)
    studies.study().ok()  # there is nothing left to run
    studies.write(arms, seeds="[1, 2]")
    studies.study().refused("began in bf16", "--out")
    assert len(started) == 2


def mode_of_study():
    store = TrialStore(load_study("s", Path("out")), Path("datasets"), ranks=1, is_dry=True)
    store.check_all()
    return study_mode(store, cores=1)


def test_a_study_compiles_once_enough_runs_share_the_cache(started, monkeypatch):
    plan = Schedule.of(load_config("tiny"))
    saving = 1.5 * (cpu.TRACING_SECONDS + 2 * cpu.TRACING_SECONDS_PER_LAYER)
    monkeypatch.setattr(cpu, "CORE_SECONDS_SAVED_PER_ACTIVATION", saving / plan.activations)
    studies.write(arms="{a: {}}", seeds=list(range(1, 21)))
    assert mode_of_study().compiled
    studies.write(arms="{a: {}}", seeds="[1]")
    assert not mode_of_study().compiled

    studies.study().ok()
    studies.write(arms="{a: {}}", seeds=list(range(1, 21)))
    assert not mode_of_study().compiled  # or its later runs would seem the faster
