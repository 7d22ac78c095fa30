"""Parts as a user would write them: ordinary modules that know little of gptlab."""

import math
import random
from collections import deque
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import gpt

SECRET_IDEA = 1234.5


@gpt.register("norm", "lp")
class LpNorm(nn.Module):
    def __init__(self, width: int, eps: float, power: float = 1.0):
        super().__init__()
        self.eps, self.power = eps, power
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        size = (x.abs() + 1e-8).pow(self.power).mean(-1, keepdim=True) ** (1 / self.power)
        return x / (size + self.eps) * self.weight


@gpt.register("norm", "secret")
class SecretNorm(LpNorm):
    def forward(self, x):
        return super().forward(x) * SECRET_IDEA


@gpt.register("feed_forward", "narrow")
class Narrow(nn.Module):
    def __init__(
        self, config: gpt.ModelConfig, hidden: int = 64, act: Literal["relu", "silu"] = "relu"
    ):
        super().__init__()
        self.act = getattr(F, act)
        self.up, self.out = nn.Linear(config.emb_dim, hidden), nn.Linear(hidden, config.emb_dim)

    def forward(self, x):
        return self.out(self.act(self.up(x)))


@gpt.register("feed_forward", "oddities")
class FeedForward(nn.Module):
    """It has the name of a class of ours, and every kind of tensor."""

    def __init__(self, config):
        super().__init__()
        width = config.emb_dim
        self.router, self.unused = nn.Linear(width, 3), nn.Linear(width, width)
        self.experts = nn.Parameter(torch.randn(3, width, width) / width)
        self.stacked = {"experts": 3}
        self.kernel = nn.Parameter(torch.randn(2, 2, width) / 9)
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
        self.turned = nn.Parameter(torch.linalg.qr(torch.randn(width, width))[0])
        self.from_numpy = nn.Parameter(torch.tensor(np.random.randn(width) * random.random()))
        self.zeroed, self.halved = nn.Linear(width, width), nn.Linear(width, width)
        nn.init.zeros_(self.zeroed.weight)
        self.halved.weight.data *= 0.5
        self.prelu = self.prelu_again = nn.PReLU()
        self.register_buffer("order", torch.randperm(width))
        self.register_buffer("is_kept", torch.rand(width) < 0.9)
        self.register_buffer("unsaved", torch.rand(width), persistent=False)
        self.plain = torch.rand(()).item()

    def forward(self, x):
        mixed = torch.einsum("bte,btd,edf->btf", self.router(x).softmax(-1), x, self.experts)
        x = self.prelu(mixed @ self.turned + self.frozen) * self.kernel.sum((0, 1))
        x = x.index_select(-1, self.order)
        x = x * self.is_kept * self.unsaved * self.plain + self.from_numpy.to(x.dtype)
        return self.zeroed(x) + self.halved(self.prelu_again(x))


@gpt.register("feed_forward", "routed")
class Routed(nn.Module):
    """Few tokens go to the rare expert, so some steps and ranks leave that unused."""

    def __init__(self, config):
        super().__init__()
        self.common, self.rare = Narrow(config), Narrow(config)

    def forward(self, x):
        result = self.common(x)
        if (is_rare := x[..., 0] > 2.2).any():
            result = result.index_put((is_rare,), self.rare(x[is_rare]))
        return result


@gpt.register("feed_forward", "noisy")
class Noisy(Narrow):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        self.passes += 1
        return super().forward(x + 0.1 * torch.randn_like(x)) * (1 + 0.1 * np.random.rand())


@gpt.register("feed_forward", "penalised")
class Penalised(Narrow):
    def __init__(self, config, layer, weight=0.5):
        super().__init__(config)
        self.layer, self.penalty = layer, weight

    def forward(self, x):
        result = super().forward(x)
        gpt.add_loss("size", self.penalty * result.square().mean())
        gpt.log_metric("layer", self.layer)
        gpt.log_metric(f"mean {self.layer}", result.mean())
        return result


@gpt.register("attention", "convolution")
class Convolution(nn.Module):
    """It knows of neither the cache nor padding."""

    def __init__(self, config):
        super().__init__()
        self.out = nn.Conv1d(config.emb_dim, config.emb_dim, 3)

    def forward(self, x):
        return self.out(F.pad(x.mT, (2, 0))).mT


@gpt.register("attention", "gated")
class Gated(gpt.Attention):
    def __init__(self, config):
        super().__init__(config)
        self.gate = nn.Linear(config.emb_dim, 1)

    def forward(self, x, context):
        return super().forward(x, context) * self.gate(x).sigmoid()


@gpt.register("block", "parallel")
class Parallel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm = gpt.make("norm", config)
        self.mix, self.think = gpt.make("attention", config), gpt.make("feed_forward", config)

    def forward(self, x, context):
        return x + self.mix(self.norm(x), context) + self.think(self.norm(x))


@gpt.register("embedding", "factored")
def factored(config, rank=4):
    return nn.Sequential(nn.Embedding(config.vocab_size, rank), nn.Linear(rank, config.emb_dim))


@gpt.register("head", "tempered")
class Tempered(nn.Linear):
    def __init__(self, config):
        super().__init__(config.emb_dim, config.vocab_size, bias=False)

    def forward(self, x):
        return 3 * super().forward(x)


@gpt.register("positions", "sines")
class Sines(nn.Module):
    def __init__(self, config):
        super().__init__()
        angles = torch.outer(torch.arange(config.context_length), torch.rand(config.emb_dim))
        self.register_buffer("table", angles.sin(), persistent=False)

    def forward(self, x, positions):
        return x + self.table[positions]


@gpt.register("init", "orthogonal")
class Orthogonal:
    def __init__(self, config, gain: float = 1.0):
        self.gain = gain

    def __call__(self, tensor, role):
        nn.init.zeros_(tensor) if role.is_bias else nn.init.orthogonal_(tensor, self.gain)


@gpt.register("schedule", "inverse_root")
class InverseRoot:
    def __init__(self, config, start: int = 4):
        self.start = start

    def __call__(self, step, steps):
        return min(1, math.sqrt(self.start / step))


gpt.register("optimizer", "sgd")(torch.optim.SGD)


class Average:
    def __init__(self):
        self.value = 0.0


@gpt.register("optimizer", "quirky")
class Quirky(torch.optim.Optimizer):
    """With state of every kind, some of it where `state_dict` does not look."""

    def __init__(self, params, lr, betas: tuple[float, float] = (0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})
        self.count, self.rng = 0, torch.Generator().manual_seed(1)

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["seen"] = group.get("seen", 0.0) + group["betas"][1]
            for p in group["params"]:
                state = self.state[p]
                state.setdefault("recent", deque(maxlen=2)).append(p.grad.clone())
                state["signs"] = state.get("signs", 0) + (p.grad > 1e-3).to(torch.int8)
                noise = torch.rand((), generator=self.rng) + torch.rand(())
                scale = noise * self.count / group["seen"] / (1 + state["signs"] / 99)
                state.setdefault("average", Average()).value += 0.1 * p.grad
                p -= group["lr"] * (scale * sum(state["recent"]) + state["average"].value)
