"""Sampling text from a model."""

from collections import Counter

import pytest
import torch
from support.processes import gptlab
from support.reference import random_ids, random_model
from support.runs import train

from gpt.inference.sampling import Sampling, choose, generate


@pytest.mark.parametrize("prompt", [1, 5, 16, 40])
def test_the_cache_changes_nothing_even_past_the_context(prompt):
    model, ids = random_model(), random_ids(prompt).tolist()
    how = Sampling(30, temperature=0)
    cached = list(generate(model, ids, 999, how))
    assert cached == list(generate(model, ids, 999, how, cached=False))
    assert cached[-1] == model(torch.tensor([(ids + cached)[-17:-1]]))[0, -1].argmax()


def test_sampling_stops_at_end_of_text():
    model = random_model()
    model.final_norm.weight.data.zero_()
    model.head.weight.data[256] = 100 * model.final_norm.bias
    assert list(generate(model, [1], 256, Sampling(temperature=0))) == []


def test_samples_repeat_by_seed_and_need_no_prompt():
    train("run").ok()
    first, again, other = (gptlab("sample", "run", "--seed", seed).ok().out for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("how", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(how, weights):
    logits, rng = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), torch.Generator().manual_seed(0)
    counts = Counter(choose(logits, Sampling(**how), rng) for _ in range(3000))
    assert set(counts) == {i for i, weight in enumerate(weights) if weight}
    shares = [counts[i] / 3000 for i in range(4)]
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)
