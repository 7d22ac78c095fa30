"""A part's name compares as text, and configs that differ in a part's option are different."""

import pickle

import pytest
from pydantic import ValidationError

from gpt.config import Config, ModelConfig
from gpt.config.choice import PART_KEYS, Choice
from gpt.hub.architectures import mismatches
from gpt.model.size import count_parameters


def test_a_choice_compares_and_hashes_as_its_name():
    half = Choice("rotary", {"fraction": 0.5})
    assert half == "rotary" == Choice("rotary") == half
    assert len({half, "rotary", Choice("rotary"), Choice("learned")}) == 2


@pytest.mark.parametrize("key", PART_KEYS.values())
def test_configs_that_differ_only_in_an_option_are_unequal(key):
    section, _, name = key.partition(".")
    one, same, other = (Config(**{section: {name: {"name": "x", "n": [n]}}}) for n in (1, 1, 2))
    assert one == same == pickle.loads(pickle.dumps(one))
    assert one != other
    assert len({one, same, other}) == 2
    assert list(one.differences(other)) == [f"{key}.n"]


def test_a_cache_tells_options_apart():
    low, high = (ModelConfig(head={"name": "low_rank", "rank": rank}) for rank in (8, 9))
    assert count_parameters(high) - count_parameters(low) == 768 + 50_257


def test_tied_weights_refuse_a_head_with_options():
    with pytest.raises(ValidationError, match="would not be used"):
        ModelConfig(tie_weights=True, head={"name": "linear", "bias": True})


def test_a_stock_class_takes_only_the_options_that_it_allows():
    config = ModelConfig(
        attention={"name": "softmax", "scale": 2},
        positions={"name": "rotary", "fraction": 0.5},
        feed_forward={"name": "gelu", "expansion": 2},
    )
    found = mismatches(config, positions=(Choice("rotary"),), feed_forward=("gelu",))
    assert found == ["attention", "positions"]
