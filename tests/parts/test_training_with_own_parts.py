"""A user's ordinary module, optimizer or schedule works wherever ours do."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from support.processes import gptlab, run_ranks
from support.reference import assert_exports_exactly, random_ids
from support.runs import assert_close_runs, assert_same_run, metrics, report, train, train_args
from torch.nn import functional as F

import gpt
from gpt.config.loading import read_settings
from gpt.console import printable
from gpt.data.tokenizer import load_tokenizer
from gpt.inference.sampling import Sampling, generate
from gpt.training.spec import resolve

pytestmark = pytest.mark.usefixtures("zoo")

MIXES = {
    "oddities": {"model__feed_forward": "oddities", "model__norm_type": "{name: lp, power: 1.5}"},
    "routed": {"model__feed_forward": "routed", "model__positions": "sines"},
    "convolution": {"model__attention": "convolution", "model__feed_forward": "penalised"},
    "block": {
        "model__block": "parallel",
        "model__attention": "gated",
        "model__positions": "rotary",
    },
    "ends": {
        "model__embedding": "factored",
        "model__head": "tempered",
        "model__init": "orthogonal",
    },
}


def new_model(*overrides):
    return resolve(read_settings("tiny", overrides)).initial_model()


def assert_resumes_exactly(**settings):
    train("unbroken", **settings).ok()
    train("resumed", "--stop-after", 3, **settings).ok()
    train("resumed", **settings).ok()
    assert_same_run("resumed", "unbroken")


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("name", MIXES)
def test_a_part_resumes_exactly_and_trains_alike_on_two_ranks(name, optimizer):
    settings = MIXES[name] | {"train__optimizer": optimizer, "train__tokens": 128 * 8}
    assert_resumes_exactly(**settings, train__probe_interval=4)
    assert len(metrics("unbroken", "probes")[3]) == 2
    run_ranks(2, *train_args("ranks", **settings, train__microbatch_size=1))
    assert_close_runs("ranks", "unbroken", 1e-3)


@pytest.mark.parametrize("name", MIXES)
def test_a_part_loads_samples_and_exports_exactly(name):
    train("run", **MIXES[name], train__tokens=128 * 4).ok()
    Path("zoo.py").unlink()
    loaded = gpt.load("run")
    assert gpt.evaluate(loaded, "datasets/tiny").test_loss == report("run")["test_loss"]
    ids = list(b"The cat")
    for _ in range(12):
        ids.append(loaded.model(torch.tensor([ids[-16:]]))[0, -1].argmax().item())
    text = gptlab("sample", "run", "--prompt=The cat", "--temperature=0", "--max-tokens=12").ok()
    assert (
        text.out == printable(load_tokenizer("bytes").to_bytes(ids).decode(errors="replace")) + "\n"
    )

    assert assert_exports_exactly(loaded.model, loaded.code) == "gptlab"
    for path in Path("out").glob("*.py"):
        assert not [w for w in ("SECRET", "1234.5", "Quirky", "DyT") if w in path.read_text()]
    assert "import gpt" not in Path("out/modeling_gptlab.py").read_text()


def test_randomness_in_forward_resumes_exactly_and_is_the_same_on_two_ranks():
    settings = {"model__feed_forward": "noisy", "train__microbatch_size": 4}
    assert_resumes_exactly(**settings)
    run_ranks(2, *train_args("ranks", **settings, train__probe_interval=3))
    assert_close_runs("ranks", "unbroken")
    assert gpt.evaluate("unbroken", "datasets/tiny").test_loss == report("unbroken")["test_loss"]
    model = gpt.load("unbroken").model
    assert model.blocks[0].feed_forward.passes == 40
    first, again = (list(generate(model, [1], 256, Sampling(9, 0))) for _ in range(2))
    assert first == again
    gptlab("export", "unbroken", "--out", "out").ok()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["oddities", "routed", "convolution", "ends"])
def test_a_part_compiles_on_two_ranks(name):
    settings = MIXES[name] | {"model__n_layers": 1, "train__microbatch_size": 2}
    run_ranks(2, *train_args("compiled", **settings, train__compile=True))
    train("eager", **settings).ok()
    assert report("compiled")["compiled"]
    assert_close_runs("compiled", "eager", 1e-3)


@pytest.mark.slow
def test_a_random_part_compiles_and_resumes_exactly():
    assert_resumes_exactly(model__feed_forward="noisy", model__n_layers=1, train__compile=True)


def test_what_a_constructor_sets_stays_and_the_rest_follows_the_init():
    settings = ["model.feed_forward=oddities", "model.init=gpt2", "model.emb_dim=128"]
    part, later = (block.feed_forward for block in new_model(*settings).blocks)
    assert not part.zeroed.weight.any()
    assert not part.zeroed.bias.any()
    assert part.halved.weight.abs().max().item() == pytest.approx(0.5 / math.sqrt(128), 1e-3)
    assert part.unused.weight.std().item() == pytest.approx(0.02, 0.05)
    assert part.experts.std().item() == pytest.approx(1 / 128, 0.05)

    torch.manual_seed(99)
    same = new_model(*settings, "model.norm_type=lp", "model.n_layers=3").blocks[0].feed_forward
    reseeded = new_model(*settings, "train.seed=1").blocks[0].feed_forward
    for name in ("experts", "frozen", "from_numpy", "order", "unsaved"):
        assert torch.equal(getattr(part, name), getattr(same, name))
        assert not torch.equal(getattr(part, name), getattr(later, name))
        assert not torch.equal(getattr(part, name), getattr(reseeded, name))


def test_a_frozen_parameter_stays():
    train("run", model__feed_forward="oddities", train__weight_decay=0.5).ok()
    before, after = new_model("model.feed_forward=oddities"), gpt.load("run").model
    assert torch.equal(*(model.blocks[0].feed_forward.frozen for model in (before, after)))


def test_a_layer_named_out_is_an_output_and_a_part_without_one_gets_a_warning():
    narrow = new_model("model.feed_forward=narrow", "model.zero_init=true").blocks[0].feed_forward
    assert narrow.up.weight.any()
    assert not narrow.out.weight.any()
    said = train("run", "--dry-run", model__feed_forward="oddities", model__zero_init=True).ok().err
    assert "oddities has no layer named `out`" in said


@pytest.mark.charts
def test_an_added_loss_is_minimised_and_logged_apart():
    model = new_model("model.feed_forward=penalised")
    settings = {"model__feed_forward": "penalised", "data__shuffle": False}
    run_ranks(2, *train_args("run", "--stop-after", 1, **settings, train__microbatch_size=2))

    tokens = torch.from_numpy(load_file("datasets/tiny/train.safetensors")["tokens"].astype(int))
    batch, outputs = tokens.unfold(0, 17, 16)[:8], []
    for block in model.blocks:
        block.feed_forward.register_forward_hook(lambda _, __, y: outputs.append(y))
    loss = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
    penalty = sum(0.5 * y.square().mean() for y in outputs)
    gradients = torch.autograd.grad(loss + penalty, list(model.parameters()))

    assert metrics("run", "loss") == pytest.approx([loss.item()])
    assert metrics("run", "added_losses") == [{"size": pytest.approx(penalty.item())}]
    means = {f"mean {n}": y.mean().item() for n, y in enumerate(outputs)}
    assert metrics("run", "part_metrics") == [pytest.approx({"layer": 0.5} | means, abs=1e-6)]
    norm = torch.nn.utils.get_total_norm(gradients).item()
    assert metrics("run", "grad_norm") == pytest.approx([norm], 1e-5)
    assert "](parts.png)" in Path("run/report.md").read_text()


TORCHS = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"]


@pytest.mark.parametrize("name", TORCHS)
def test_any_of_torchs_optimizers_resumes_exactly(name):
    gpt.register("optimizer", "theirs")(getattr(torch.optim, name))
    assert_resumes_exactly(train__optimizer="theirs", train__tokens=128 * 6)


def test_an_optimizer_with_odd_state_resumes_on_two_ranks_without_pickle():
    settings = {"train__optimizer": "{name: quirky, betas: [0.5, 0.7]}"}
    assert_resumes_exactly(**settings)
    train("ranks", "--stop-after", 3, **settings).ok()
    run_ranks(2, *train_args("ranks", **settings))
    assert_close_runs("ranks", "unbroken", 1e-3)
    suffixes = {path.suffix for path in Path("ranks/checkpoints/latest").glob("*.*")}
    assert suffixes == {".safetensors", ".json", ".jsonl"}


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_and_a_schedule_match_a_plain_loop(fused):
    settings = {"train__optimizer": f"{{name: sgd, momentum: 0.8, nesterov: true, fused: {fused}}}"}
    settings |= {"train__schedule": "{name: inverse_root, start: 3}", "data__shuffle": False}
    train("run", **settings, train__learning_rate=0.3, train__clipping_max_norm=0.5).ok()

    model, losses = new_model(), []
    sgd = torch.optim.SGD(model.parameters(), momentum=0.8, nesterov=True, weight_decay=0.01)
    tokens = torch.from_numpy(load_file("datasets/tiny/train.safetensors")["tokens"].astype(int))
    for step, batch in enumerate(tokens.unfold(0, 17, 16)[:160].split(8), 1):
        sgd.param_groups[0]["lr"] = 0.3 * min(1, math.sqrt(3 / step))
        sgd.zero_grad()
        loss = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        sgd.step()
        losses.append(loss.item())
    assert metrics("run", "loss") == pytest.approx(losses, abs=1e-4)


def test_muon_takes_a_declared_stack_as_that_many_matrices():
    settings = {"model__feed_forward": "oddities", "train__optimizer": "muon"}
    train("run", "--stop-after", 1, **settings).ok()
    state = load_file("run/checkpoints/latest/optimizer.safetensors")
    with_muon = {
        key.split(".")[3] for key in state if ".0.feed_forward." in key and "momentum" in key
    }
    assert with_muon == {"router", "unused", "experts", "turned", "zeroed", "halved"}


def test_a_norm_from_a_script_resumes_and_exports():
    @gpt.register("norm", "max")
    class MaxNorm(torch.nn.Module):
        def __init__(self, width, e):
            super().__init__()
            self.eps = e

        def forward(self, x):
            return x / (x.abs().amax(-1, keepdim=True) + self.eps)

    assert_resumes_exactly(model__norm_type="max")
    ids = random_ids(1, 9)
    loaded = gpt.load("resumed")
    assert_exports_exactly(loaded.model, loaded.code)
    assert loaded.model.features(ids).abs().max().item() == pytest.approx(1, 1e-4)


def test_init_from_brings_its_parts_and_then_needs_its_parent_no_more():
    train("first", **MIXES["oddities"], train__seed=5).ok()
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("imports: [zoo.py]", ""))
    train("second", "--stop-after", 0, train__init_from="first").ok()
    ids = random_ids(2, 16)
    assert torch.equal(gpt.load("second").model(ids), gpt.load("first").model(ids))
    train("unbroken", train__init_from="first").ok()
    Path("first").rename("gone")
    train("second", train__init_from="first").ok()
    assert_same_run("second", "unbroken")


@pytest.mark.slow
def test_bench_sweeps_an_option():
    options = ["--set=model.feed_forward=narrow", "--sweep=model.feed_forward.hidden=8,16"]
    out = gptlab("bench", "tiny", *options, "--rounds=1", "--seconds=0.1").ok().out
    assert "hidden=8" in out
    assert "hidden=16" in out
