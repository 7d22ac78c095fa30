"""The speedrun's config against a plain loop that was written from the recipe alone."""

import math

import pytest
import torch
from safetensors.numpy import load_file
from support.processes import gptlab
from support.reference import random_ids, random_model
from support.runs import metrics, resolved, sets
from torch.nn import functional as F

import gpt
from gpt.config.loading import read_settings
from gpt.optim.schedule import Schedule
from gpt.training.spec import resolve

NAME = "8xa100m40-speedrun"
WIDTH, HEAD, LENGTH, ROWS, STEPS = 256, 128, 16, 8, 20
SMALL = {
    **{"model.emb_dim": WIDTH, "model.n_heads": 2, "model.n_layers": 2},
    **{"model.context_length": LENGTH, "train.batch_size": ROWS, "train.device": "cpu"},
    **{"train.tokens": STEPS * ROWS * LENGTH, "train.optimizer.eps": 1e-10 / (ROWS * LENGTH)},
    **{"data.dataset": "tiny", "data.tokenizer": "bytes", "data.validation.tokens": 64},
    **{"data.test.start": 1000, "data.test.tokens": 64},
}


def summed_loss(w, batch):
    def norm(x, name=None):
        return F.rms_norm(x, x.shape[-1:], w[f"{name}.weight"] if name else None)

    def linear(x, name):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def turn(x):
        rates = torch.tensor([1024 ** (-j / 31) for j in range(32)] + [0] * 32)
        angles = torch.outer(torch.arange(LENGTH), rates)
        a, b = x[..., :64], x[..., 64:]
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1
        )

    x = start = norm(w["token_embedding.weight"][batch[:, :-1]], "embedding_norm")
    for at in ("blocks.0", "blocks.1"):
        if f"{at}.shortcut" in w:
            x = w[f"{at}.shortcut"][0] * x + w[f"{at}.shortcut"][1] * start
        y = norm(x, f"{at}.attention_norm")
        q, k, v = (
            linear(y, f"{at}.{n}").view(ROWS, LENGTH, -1, HEAD).transpose(1, 2) for n in "qkv"
        )
        if at == "blocks.0":
            first = v
        elif (share := w.get(f"{at}.attention.first_share")) is not None:
            v = (1 - share) * v + share * first
        scores = 0.12 * turn(norm(q)) @ turn(norm(k)).mT + torch.full(
            (LENGTH,) * 2, -math.inf
        ).triu(1)
        x = x + linear((scores.softmax(-1) @ v).transpose(1, 2).flatten(2), f"{at}.attention.out")
        y = linear(norm(x, f"{at}.feed_forward_norm"), f"{at}.feed_forward.up")
        x = x + linear(y.relu() ** 2, f"{at}.feed_forward.out")
    z = linear(norm(x, "final_norm"), "head")
    return F.cross_entropy((15 * z / (z**2 + 15**2).sqrt()).mT, batch[:, 1:], reduction="sum")


def newton_schulz(update):
    is_tall = len(update) > update.size(1)
    x = update.T if is_tall else update
    x = x / (x.norm() + 1e-7)
    for _ in range(12):
        gram = x @ x.T
        x = 2 * x + (-1.5 * gram + 0.5 * gram @ gram) @ x
    return (x.T if is_tall else x) * max(1, len(update) / update.size(1)) ** 0.5


def plain_loop(start, batches):
    w = {}
    for name, tensor in start.items():
        names = [name.replace("attention.qkv", n) for n in "qkv"] if "qkv" in name else [name]
        w |= {n: part.clone().requires_grad_() for n, part in zip(names, tensor.chunk(len(names)))}
    groups = [
        {"params": [w["token_embedding.weight"]], "peak": 0.7},
        {"params": [w["head.weight"]], "peak": 0.004},
        {"params": [tensor for tensor in w.values() if tensor.ndim == 1], "peak": 0.015},
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-10, weight_decay=0.001)
    momenta = {t: torch.zeros_like(t) for n, t in w.items() if "blocks" in n and t.ndim == 2}

    for step, batch in enumerate(batches, 1):
        share = min(1, (1 - step / STEPS) / 0.7)
        (loss := summed_loss(w, batch)).backward()
        yield loss.item() / (ROWS * LENGTH)
        for group in adamw.param_groups:
            group["lr"] = group["peak"] * share
        adamw.step()
        for tensor, momentum in momenta.items():
            momentum.mul_(0.95).add_(0.05 * tensor.grad)
            direction = newton_schulz(0.05 * tensor.grad + 0.95 * momentum)
            tensor.data = tensor.data * (1 - 0.025 * share * 0.05) - 0.025 * share * direction
        for tensor in w.values():
            tensor.grad = None


@pytest.mark.parametrize("name", [NAME, f"{NAME}-shortcuts"])
def test_twenty_steps_match_a_plain_loop(name):
    settings = SMALL | {"train__precision": "fp32"}
    command = ("train", name, "datasets", "--run-dir", "run", *sets(settings))
    gptlab(*command, "--stop-after", 0).ok()
    start = gpt.load("run").model.state_dict()
    gptlab(*command).ok()
    tokens = torch.from_numpy(load_file("datasets/tiny/train.safetensors")["tokens"].astype(int))
    batches = tokens.unfold(0, LENGTH + 1, LENGTH)[: STEPS * ROWS].split(ROWS)
    assert metrics("run", "loss") == pytest.approx(list(plain_loop(start, batches)), abs=1e-4)
    assert metrics("run", "loss")[-1] < 4


def test_it_has_the_published_size_budget_and_initial_weights():
    config = resolved(NAME)
    plan = Schedule.of(config)
    assert (plan.parameters, plan.steps, plan.tokens_per_step) == (162_282_577, 3250, 512 * 1024)
    assert (config.model.head_dim, config.data.shuffle) == (128, False)
    assert config.train.optimizer.options["eps"] == pytest.approx(1e-10 / 524_288, rel=1e-6, abs=0)
    assert [plan.lr_factor(step) for step in (1, 975, 3250)] == [1, 1, 0]

    small = [f"{key}={value}" for key, value in SMALL.items()]
    model = resolve(read_settings(f"{NAME}-shortcuts", small)).initial_model()
    fixed = {"norm.weight": [1], "shortcut": [0, 1], "first_share": [0.5]}
    fixed |= dict.fromkeys(["bias", "out.weight", "head.weight"], [0])  # noqa: RUF024
    for name, tensor in model.named_parameters():
        if values := next((v for end, v in fixed.items() if name.endswith(end)), None):
            assert tensor.unique().tolist() == values, name
        else:
            variance = 1 if "embedding" in name else 0.33 / WIDTH
            assert tensor.var().item() == pytest.approx(variance, 0.03), name


@pytest.mark.parametrize(
    ("asked", "products", "stream"),
    [
        ("bf16", torch.bfloat16, torch.bfloat16),
        ("bf16", torch.float16, torch.float32),
        ("fp32", torch.bfloat16, torch.float32),
    ],
)
def test_the_residual_stream_has_its_precision(asked, products, stream):
    low_rank = {"name": "low_rank", "rank": 4}
    changes = {"embedding": low_rank, "positions": "rotary", "norm_placement": "peri"}
    model, seen = random_model(residual_precision=asked, **changes), []
    for block in model.blocks:
        block.register_forward_hook(lambda _, inputs, x: seen.extend([inputs[0].dtype, x.dtype]))
    with torch.autocast("cpu", products):
        model(random_ids(1, 8))
    assert seen == [stream] * 4
