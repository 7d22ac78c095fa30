"""The shipped parts and their options follow their formulas, resume, compile and export."""

import json
from pathlib import Path

import pytest
import torch
from support.formulas import plain_model
from support.processes import run_ranks
from support.reference import assert_exports_exactly, random_ids, random_model
from support.runs import assert_close_runs, assert_same_run, metrics, report, train, train_args
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from gpt.config import ModelConfig, load_config
from gpt.data.batches import Batch
from gpt.inference.sampling import Sampling, generate
from gpt.model import grouped
from gpt.model.objective import Objective
from gpt.model.size import count_active_parameters, count_parameters, flops_per_token
from gpt.parts.checks.traits import is_incremental

LOW = {"name": "low_rank", "rank": 5}
MIXTURE = {"name": "mixture", "experts": 5, "active": 2, "balance": 0.3}
LLAMA = {"norm_type": "pytorch_rmsnorm", "positions": "rotary", "feed_forward": "swiglu"}
# Each model, and its type in transformers.
MODELS = {
    "mixture": ({"feed_forward": MIXTURE}, "gptlab"),
    "one expert": ({"feed_forward": MIXTURE | {"active": 1}, "bias": False}, "gptlab"),
    "low rank": ({"embedding": LOW, "head": LOW}, "gpt2"),
    "capped low rank": ({"embedding": LOW, "head": LOW, "logit_cap": 3}, "gptlab"),
    "gelu": ({"feed_forward": {"name": "handrolled_gelu", "expansion": 2.5}}, "gpt2"),
    "groups": ({"norm_type": {"name": "group_norm", "groups": 2}}, "gptlab"),
    "one group": ({"norm_type": {"name": "group_norm", "groups": 1}}, "gpt2"),
    "grouped queries": ({"n_heads": 4, "n_kv_heads": 2, "qkv_bias": True}, "gpt2"),
    "grouped llama": (LLAMA | {"n_heads": 4, "n_kv_heads": 2}, "llama"),
    "grouped qwen": (LLAMA | {"n_kv_heads": 1, "qk_norm": True, "bias": False}, "qwen3"),
    "speedrun": (
        {
            "n_layers": 3,
            "n_heads": 4,
            "n_kv_heads": 2,
            "qk_norm": True,
            "embedding_norm": True,
            "attention": {
                "name": "softmax",
                "scale": 0.3,
                "qk_gain": False,
                "value_residual": True,
            },
            "block": {"name": "standard", "shortcut": True},
            "positions": {"name": "rotary", "fraction": 0.5},
            "head": {"name": "linear", "bias": True},
            "logit_cap": 2,
            "logit_cap_curve": "algebraic",
            "residual_precision": "bf16",
        },
        "gptlab",
    ),
}
# Training is slow, so the parts that can share a model do.
THREE_PARTS = MODELS["low rank"][0] | MODELS["gelu"][0] | MODELS["groups"][0]
MODELS["three parts"] = (THREE_PARTS, "gptlab")
MAIN = ["mixture", "three parts", "grouped llama", "speedrun"]


def settings_of(name):
    return {f"model__{key}": json.dumps(value) for key, value in MODELS[name][0].items()}


def assert_follows_its_formula(model, chunk=16):
    batch = random_ids(3, 17)
    exact = {name: p.detach().double().requires_grad_() for name, p in model.named_parameters()}
    logits, added = plain_model(model.config, exact, batch[:, :-1])
    loss = F.cross_entropy(logits.mT, batch[:, 1:]) + added
    torch.testing.assert_close(model(batch[:, :-1]).double(), logits, atol=1e-4, rtol=1e-4)

    ours, _ = Objective(model.train(), chunk=chunk)(
        Batch.from_sequences(batch), torch.tensor(1 / 48)
    )
    assert ours.item() == pytest.approx(loss.item(), 1e-6)
    found = torch.autograd.grad(ours, list(model.parameters()))
    for name, a, b in zip(exact, found, torch.autograd.grad(loss, list(exact.values()))):
        assert (a - b).norm() <= 1e-4 * b.norm() + 1e-8, name


@pytest.mark.parametrize("chunk", [0, 16])
@pytest.mark.parametrize("name", MODELS)
def test_output_and_gradients_follow_the_formula(name, chunk):
    assert_follows_its_formula(random_model(**MODELS[name][0]), chunk)


@pytest.mark.parametrize("name", MODELS)
def test_it_caches_and_exports_as_a_stock_class_wherever_that_is_exact(name):
    model, wanted = random_model(**MODELS[name][0]), MODELS[name][1]
    assert is_incremental(model.config)
    how = Sampling(20, temperature=0)
    assert list(generate(model, [1], 999, how)) == list(
        generate(model, [1], 999, how, cached=False)
    )
    is_twin = name in ("low rank", "one group", "grouped queries")
    assert assert_exports_exactly(model, is_twin=is_twin) == wanted


@pytest.mark.parametrize("name", MAIN)
def test_it_resumes_exactly_and_trains_alike_on_two_ranks_with_muon(name):
    settings = settings_of(name) | {"train__optimizer": "muon", "train__microbatch_size": 2}
    settings |= {"train__tokens": 128 * 6}
    train("unbroken", **settings).ok()
    train("resumed", "--stop-after", 3, **settings).ok()
    train("resumed", **settings).ok()
    assert_same_run("resumed", "unbroken")
    run_ranks(2, *train_args("ranks", **settings))
    assert_close_runs("ranks", "unbroken", 1e-3)


@pytest.mark.parametrize("name", MAIN)
def test_it_compiles_as_one_graph_in_bf16(name):
    model, batch = random_model(**MODELS[name][0]).train(), random_ids(2, 17)
    eager = Objective(model, torch.bfloat16)
    torch._dynamo.reset()
    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        losses = [
            objective(Batch.from_sequences(batch), torch.tensor(1 / 32))[0]
            for objective in (compiled, eager)
        ]
    for a, b in zip(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses)):
        assert (a - b).norm() <= 0.05 * b.norm() + 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixture", "speedrun"])
def test_inductor_compiles_it_on_two_ranks(name):
    settings = settings_of(name) | {"model__n_layers": 2, "train__microbatch_size": 2}
    run_ranks(2, *train_args("compiled", **settings, train__compile=True))
    train("eager", **settings).ok()
    assert_close_runs("compiled", "eager", 1e-3)


def lopsided():
    """Experts 1 and 3 get every token."""
    model = random_model(feed_forward=MIXTURE)
    for block in model.blocks:
        block.feed_forward_norm.bias.data[0] = 30
        block.feed_forward.router.weight.data[:, 0] = torch.tensor([-1, 1, -1, 1, -1])
    return model


def test_no_token_is_dropped_and_an_expert_without_any_is_no_problem():
    model = lopsided().train()
    assert_follows_its_formula(model)
    scalars = Objective(model)(Batch.from_sequences(random_ids(2, 17)), torch.ones(()))[1]
    assert scalars["part_metrics/use of experts, block 2"].tolist() == [0, 1, 0, 1, 0]


def test_torchs_grouped_product_is_called_rightly(monkeypatch):
    """An H100 takes that path. Here, torch's own version of it for the CPU stands in."""
    monkeypatch.setattr(
        grouped, "_products", lambda rows, m, ends: torch._grouped_mm(rows, m, ends)
    )
    monkeypatch.setattr(grouped, "_outer_products", lambda a, b, e: torch._grouped_mm(a.T, b, e))
    assert_follows_its_formula(lopsided())


@pytest.mark.cuda
def test_a_mixture_on_a_gpu_has_the_cpus_gradients():
    batch, model = random_ids(2, 17), lopsided().train()
    loss = Objective(model)(Batch.from_sequences(batch), torch.tensor(1 / 32))[0]
    wanted = torch.autograd.grad(loss, list(model.parameters()))
    with torch.autocast("cuda", torch.bfloat16):
        loss = Objective(model.cuda())(
            Batch.from_sequences(batch.cuda()), torch.tensor(1 / 32).cuda()
        )[0]
    for a, b in zip(torch.autograd.grad(loss, list(model.parameters())), wanted):
        assert (a.cpu() - b).norm() <= 0.1 * b.norm() + 1e-3


@pytest.mark.parametrize("experts", [2, 16])
def test_work_grows_with_the_active_experts_alone(experts):
    def flops(feed_forward):
        part = random_model(feed_forward=feed_forward, bias=False).blocks[0].feed_forward
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            part(torch.randn(4, 16, 32, requires_grad=True)).sum().backward()
        return counter.get_total_flops()

    wide = flops({"name": "gelu", "expansion": 8})
    assert wide <= flops({"name": "mixture", "experts": experts}) < (1 + experts / 100) * wide


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"feed_forward": "mixture"}, 446_410_752),
        ({"embedding": "low_rank"}, 130_943_360),
        ({"head": "low_rank"}, 130_943_360),
        ({"embedding": "low_rank", "head": "low_rank"}, 98_877_184),
    ],
)
def test_the_published_sizes(changes, count):
    assert count_parameters(ModelConfig(**changes)) == count


def test_a_mixture_counts_as_its_active_experts():
    mixture, wide = (
        ModelConfig(feed_forward=f) for f in ("mixture", {"name": "gelu", "expansion": 8})
    )
    routers = 12 * 6 * 768
    assert count_active_parameters(mixture) == count_parameters(wide) + routers + 12 * 768
    assert flops_per_token(mixture) == flops_per_token(wide) + 6 * routers
    assert load_config("8xa100m40-mixture").train.tokens == "chinchilla"


@pytest.mark.charts
def test_a_mixtures_run_reports_its_experts_and_holds_to_its_microbatch():
    mixture = settings_of("mixture") | {"train__microbatch_size": 4}
    train("run", "--stop-after", 5, **mixture).ok()
    logged, added = metrics("run", "part_metrics")[0], metrics("run", "added_losses")[0]
    assert sum(logged["use of experts, block 2"]) == pytest.approx(2, abs=1e-3)
    assert added["balance"] == pytest.approx(0.3 * 2 * logged["imbalance"])
    assert report("run")["parameters"] - report("run")["active_parameters"] == 2 * 3 * 8352
    assert all(w in Path("run/report.md").read_text() for w in ("Active parameters", "parts.png"))

    train("run", **mixture | {"train__microbatch_size": 8}).refused(
        "train.microbatch_size", "had 4"
    )
    run_ranks(4, *train_args("run", **mixture), status=2).refused("now has 2")
    run_ranks(2, *train_args("run", **mixture))
    free = {"model__feed_forward": "{name: mixture, balance: 0}"}
    train("free", "--stop-after", 5, **free).ok()
    train("free", **free, train__microbatch_size=2).ok()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.feed_forward={name: mixture, active: 7}", "active"),
        ("model.norm_type={name: group_norm, groups: 5}", "1, 2, 4, 8, 16"),
        ("model.attention.scale=0", "positive"),
        ("model={init: {name: fan_in, zero_head: true}, tie_weights: true}", "zero_head"),
        ("model.n_kv_heads=3", "model.n_heads"),
        ("model.head={name: low_rank, rank: 0}", "model.head.rank"),
        ("train.optimizer={name: muon, coefficients: [1, 2]}", "coefficients"),
        ("train.precision=tf32", "Ampere"),
    ],
)
def test_a_bad_option_gets_one_message(setting, words):
    train("run", "--set", setting).refused(words)


@pytest.mark.parametrize("setting", [".balance=0.1", "={name: mixture, balance: 0.1}"])
def test_init_from_keeps_the_options_that_are_left_out(setting):
    train("first", "--stop-after", 0, model__feed_forward="{name: mixture, active: 4}").ok()
    options = ("--stop-after", 0, "--set", f"model.feed_forward{setting}")
    train("second", *options, train__init_from="first").ok()
    wanted = {"name": "mixture", "active": 4, "balance": 0.1}
    assert report("second")["config"]["model"]["feed_forward"] == wanted
