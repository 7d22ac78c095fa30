"""Trained models in the book's layout, whose tensors do not show their architecture."""

import json
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from support.book import save_as_his
from support.processes import gptlab
from support.reference import random_ids, random_model, small_config
from torch.nn import functional as F

import gpt
from gpt.model.build import build_model

ENGLISH = " ".join(topics["specialnames"].split()).encode()
GROUPS = {"name": "group_norm", "groups": 4}
ACTIVATIONS = {"relu": F.relu, "squared relu": lambda x: F.relu(x) ** 2}


@cache
def trained(kind, seed=0, steps=150):
    norm = GROUPS if kind == "groups" else "handrolled_layernorm"
    model = build_model(small_config(norm_type=norm, n_layers=1), seed=seed)
    block = model.blocks[0]

    def post_norm(x, context):
        x = block.attention_norm(x + block.attention(x, context))
        return block.feed_forward_norm(x + block.feed_forward(x))

    if kind in ACTIVATIONS:
        block.feed_forward.activation = ACTIVATIONS[kind]
    if kind == "post-norm":
        block.forward = post_norm
    text = torch.tensor(list(ENGLISH)) + 128 * (kind == "not English")
    optimizer, rng = torch.optim.AdamW(model.parameters(), 1e-2), torch.Generator().manual_seed(0)
    for _ in range(steps):
        rows = text[torch.randint(len(text) - 17, (32, 1), generator=rng) + torch.arange(17)] % 256
        F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def state(**settings):
    path = Path("book/model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_loads_as(model):
    assert torch.equal(gpt.load("book").model(random_ids(2, 16)), model(random_ids(2, 16)))


def test_the_books_own_model_loads_with_nothing_stated():
    save_as_his(trained("plain"), "book", "book")
    assert_loads_as(trained("plain"))


def test_a_group_norm_is_asked_about_and_then_loads():
    save_as_his(trained("groups"), "book", "book")
    gptlab("sample", "book").refused("norm_type", '{"name": "group_norm", "groups": N}')
    state(norm_type="group_norm")
    gptlab("sample", "book").refused('"groups": N')
    state(norm_type=GROUPS)
    assert_loads_as(trained("groups"))


@pytest.mark.parametrize(("kind", "key"), [("relu", "activation"), ("post-norm", "norm_placement")])
def test_an_architecture_that_we_lack_is_refused(kind, key):
    save_as_his(trained(kind), "book", "book")
    state(norm_type="handrolled_layernorm")
    gptlab("sample", "book").refused(key)


def test_squared_relu_is_noticed_where_gelu_fits_it_better_than_relu():
    save_as_his(trained("squared relu", seed=1, steps=60), "book", "book")
    gptlab("sample", "book").refused("activation", "with squared ReLU")


def test_a_model_that_cannot_be_tried_loads_once_the_messages_settings_are_added():
    save_as_his(trained("not English"), "book", "book")
    message = gptlab("sample", "book").refused("worse than guessing").err
    statement = message.partition("that is ")[2].partition(". Other")[0]
    state(**json.loads("{" + statement + "}"))
    assert_loads_as(trained("not English"))


def test_stated_settings_are_followed_and_those_of_training_are_ignored():
    attention = {"name": "softmax", "scale": 1.0}
    model = random_model(norm_type="shifted_rmsnorm", norm_eps=1e-3, attention=attention)
    save_as_his(model, "book", "book")
    state(norm_type="shifted_rmsnorm", norm_eps=1e-3, attention_scale=1, clipping_max_norm=3.5)
    assert_loads_as(model)


@pytest.mark.parametrize(
    "stated",
    [
        {"post_norm": True},
        {"norm_first": False},
        {"layer_norm_eps": 1e-12},
        {"hidden_act": "silu"},
        {"sliding_window": 8},
        {"norm_type": "instance_norm"},
    ],
)
def test_a_setting_that_we_would_not_follow_is_refused(stated):
    save_as_his(random_model(), "book", "book")
    state(**stated)
    gptlab("sample", "book").refused(*stated)
