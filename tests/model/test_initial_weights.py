"""Which weights follow `model.init`, and the values that they start with."""

import copy
import math

import pytest
import torch
from support.reference import (
    small_config,
)
from torch import nn

import gpt
from gpt.config import ModelConfig
from gpt.model.build import build_model
from gpt.model.registry import REGISTRY


@pytest.mark.parametrize("init", ["pytorch", "gpt2"])
@pytest.mark.parametrize("name", REGISTRY["norm"])
def test_weights_outside_the_norms_start_the_same(name, init):
    plain = build_model(small_config(norm_type="no_norm", init=init), 7).state_dict()
    other = build_model(small_config(norm_type=name, init=init), 7).state_dict()
    assert all(torch.equal(tensor, other[key]) for key, tensor in plain.items())
    reseeded = build_model(small_config(norm_type=name, init=init), 8).state_dict()
    assert not torch.equal(plain["head.weight"], reseeded["head.weight"])


def test_the_inits_have_their_distributions():
    default = build_model(small_config(emb_dim=256), 0)
    assert default.token_embedding.weight.std().item() == pytest.approx(1, 0.02)
    layer = default.blocks[0].feed_forward.out
    assert layer.weight.abs().max().item() == pytest.approx(1 / 32, 0.001)
    assert layer.weight.std().item() == pytest.approx(1 / 32 / math.sqrt(3), 0.02)
    assert 0.9 / 32 < layer.bias.abs().max() <= 1 / 32

    for name, tensor in build_model(small_config(emb_dim=256, init="gpt2"), 0).named_parameters():
        if name.endswith("bias"):
            assert not tensor.any()
        elif tensor.ndim == 2:
            assert tensor.std().item() == pytest.approx(0.01 if ".out." in name else 0.02, 0.05)


@pytest.mark.parametrize(("init", "scale"), [("gpt2", 8), ("pytorch", 0.16)])
@pytest.mark.parametrize("norm", ["dyt", "derf"])
def test_squashing_norms_get_equally_large_embeddings_from_either_init(norm, init, scale):
    model = build_model(small_config(norm_type=norm, init=init, emb_dim=64), 0)
    assert model.embedding_scale.weight.item() == pytest.approx(scale)
    assert model.final_norm.alpha.item() == 1


def test_zero_init_makes_each_block_the_identity_and_leaves_other_weights_alone():
    plain, zeroed = (build_model(small_config(zero_init=on), 0).state_dict() for on in (0, 1))
    for name, tensor in zeroed.items():
        assert torch.equal(tensor, plain[name] * (".out." not in name))


def test_the_factors_from_the_rank_have_a_variance_of_one_over_it():
    low = {"name": "low_rank", "rank": 64}
    model = build_model(ModelConfig(embedding=low, head=low, n_layers=1, vocab_size=999), 0)
    for part in (model.token_embedding, model.head):
        assert part[1].weight.var().item() == pytest.approx(1 / 64, 0.03)


class OwnBias(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.ones_(self.bias)


class OwnDraw(nn.Embedding):
    def reset_parameters(self):
        nn.init.normal_(self.weight)


class Layers(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.plain = nn.Linear(64, 64)
        self.copied = copy.deepcopy(self.plain)
        self.convolution = nn.Conv1d(64, 64, 1)
        self.table = nn.Embedding(64, 64, padding_idx=0)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
        self.reset = nn.Linear(64, 64)
        self.reset.weight.data.zero_()
        self.reset.reset_parameters()
        self.own_bias = OwnBias(64, 64)
        self.own_draw = OwnDraw(64, 64)
        self.doubled = nn.Linear(64, 64)
        self.doubled.weight.data *= 2
        self.redrawn = nn.Embedding(64, 64)
        nn.init.normal_(self.redrawn.weight)
        self.given = nn.Embedding.from_pretrained(torch.randn(64, 64))

    def forward(self, x):
        return x


def test_only_weights_left_at_pytorchs_defaults_follow_the_init():
    gpt.register("feed_forward", "layers")(Layers)
    part = build_model(small_config(feed_forward="layers", init="gpt2"), 0).blocks[0].feed_forward
    following = {name for name, layer in part.named_children() if layer.weight.std() < 0.03}
    assert following == {"plain", "copied", "convolution", "table", "normed", "reset", "own_bias"}
    assert part.own_bias.bias.eq(1).all()
    assert not part.doubled.bias.any()
    for layer in [*part.modules(), nn.Linear(1, 1)]:
        assert "reset_parameters" not in vars(layer)
