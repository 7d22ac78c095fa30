"""Token files from anywhere: what is read from them, and what is refused."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.batches import batch_at
from support.processes import Forked
from support.runs import report, train, train_args, write_dataset

from gpt.config import load_config
from gpt.data.permutation import shuffled
from gpt.data.token_file import TokenFile

TOKENS = (np.arange(5000) % 251).astype(np.uint16)


def foreign(**tensors):
    Path("datasets/foreign").mkdir()
    save_file(tensors or {"tokens": TOKENS}, "datasets/foreign/train.safetensors")
    save_file({"tokens": TOKENS[1:]}, "datasets/foreign/validation.safetensors")
    return {"data__dataset": "foreign"}


def test_a_bare_tokens_tensor_trains_without_any_tokenizer(hub):
    settings = foreign() | {"data__tokenizer": "gpt2", "train__tokens": 256}
    Forked(*train_args("run", **settings), env=hub.env).wait().ok()
    assert report("run")["status"] == "completed"
    assert not [request for request in hub.requests if "gpt2" in request]


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"tokens": TOKENS.astype(np.int32)}, ["I32", "uint16"]),
        ({"tokens": TOKENS.reshape(2, -1)}, ["1-D"]),
        ({"ids": TOKENS}, ["no tensor named tokens", "ids"]),
        ({"tokens": np.append(TOKENS, np.uint16(257))}, ["token id 257", "data.tokenizer"]),
        ({"tokens": TOKENS[:2000]}, ["too few tokens", "train.tokens to 1920", "max_epochs to 2"]),
        ({"tokens": TOKENS[:0]}, ["too few tokens"]),
    ],
)
def test_a_bad_file_is_refused_by_name_before_training(tensors, words):
    train("run", **foreign(**tensors)).refused("foreign/train.safetensors", *words)
    assert not Path("run").exists()


@pytest.mark.parametrize("size", [0, 20, 9000])
def test_a_truncated_file_is_refused(size):
    settings = foreign()
    os.truncate("datasets/foreign/train.safetensors", size)
    train("run", **settings).refused("train.safetensors", "truncated")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"data__test__start": 500}, ["data.validation", "data.test", "overlap"]),
        ({"data__test__tokens": 1e7}, ["data.test", "past the end"]),
        ({"data__validation__tokens": 15}, ["data.validation", "too short"]),
        ({"data__tokenizer": "gpt2"}, ["train.safetensors", "made by the bytes tokenizer"]),
        ({"data__dataset": "absent"}, ["datasets/absent", "gptlab prepare"]),
    ],
)
def test_data_that_cannot_serve_the_config_is_refused(settings, words):
    train("run", **settings).refused(*words)


def test_a_file_of_more_than_four_billion_tokens():
    count = 2**32 + 1601
    header = json.dumps(
        {"tokens": {"dtype": "U16", "shape": [count], "data_offsets": [0, 2 * count]}}
    )
    with Path("huge").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.seek(2 * (count - 17), os.SEEK_CUR)
        file.write(TOKENS[1:18].tobytes())
    file = TokenFile.open(Path("huge"), 257)
    assert (len(file), file.count_sequences(16)) == (count, 2**28 + 100)
    config = load_config("tiny", ["data.shuffle=false", "train.batch_size=4"])
    assert batch_at(2**26 + 25, [file], config, range(4))[-1].tolist() == list(range(1, 18))
    assert len(file.fingerprint()) == 32


@pytest.mark.parametrize("count", [1, 2, 255, 256, 257, 1000, 65_537])
def test_shuffling_is_a_permutation(count):
    order = shuffled(np.arange(count), count, "key")
    assert np.array_equal(np.sort(order), np.arange(count))
    if count >= 1000:
        assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.1


def test_each_epoch_visits_every_sequence_once_in_an_order_of_its_own():
    file = TokenFile(Path(), np.arange(16 * 20 + 1, dtype=np.uint16), 2**16)

    def order(*overrides):
        config = load_config("tiny", overrides)
        batches = [batch_at(step, [file], config, range(8)) for step in range(1, 6)]
        return (np.concatenate(batches)[:, 0] // 16).tolist()

    assert order("data.shuffle=false") == 2 * list(range(20))
    assert sorted(order()[:20]) == sorted(order()[20:]) == list(range(20))
    assert order()[:20] != order()[20:]
    assert order() != order("train.seed=1")


def test_the_same_tokens_for_training_and_validation_are_refused():
    train("run", **write_dataset("same", TOKENS, TOKENS)).refused("same tokens", "gptlab prepare")


def test_a_dataset_from_a_later_release_is_refused():
    settings = foreign()
    Path("datasets/foreign/gptlab-dataset.json").write_text('{"format": 9, "tokenizer": "bytes"}')
    train("run", **settings).refused("format 9", "Upgrade")
