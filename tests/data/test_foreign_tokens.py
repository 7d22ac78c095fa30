"""Ids that another tokenizer made, declared as one of ours."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.processes import gptlab
from support.runs import train, write_dataset
from tokenizers import ByteLevelBPETokenizer

from gpt.data.plausibility import check_plausible
from gpt.errors import UserError

TEXT = topics["specialnames"]
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n\n" * 99


def own_bpe(size):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], size, min_frequency=1, show_progress=False)
    return np.array(tokenizer.encode(TEXT).ids, np.uint16)


def convert(ids, tokenizer, *options):
    np.save("ids.npy", ids)
    return gptlab(
        "convert", "--train=ids.npy", "--out=datasets/new", "--tokenizer", tokenizer, *options
    )


@pytest.mark.parametrize(
    ("size", "tokenizer", "words"),
    [
        (256, "bytes", "do not read as text"),
        (600, "bytes", "tokenizer lacks"),
        (600, "gpt2", "do not read as text"),
        (5000, "gpt2", "do not read as text"),
    ],
)
def test_ids_of_a_users_own_bpe_are_refused_wherever_they_come_in(size, tokenizer, words):
    ids = own_bpe(size)
    convert(ids, tokenizer).refused("ids.npy", words, "gptlab prepare")
    assert not Path("datasets/new").exists()
    settings = write_dataset("own", ids[3000:], ids[:3000]) | {"data__tokenizer": tokenizer}
    roomy = {"model__vocab_size": 640} if tokenizer == "bytes" else {}
    train("run", **settings, **roomy).refused("own/train.safetensors", words)
    if roomy:
        train("run", "--stop-after=0", **roomy).ok()
        gptlab("eval", "run", "datasets/own").refused("own/validation.safetensors", words)


@pytest.mark.parametrize("text", [TEXT, RUSSIAN], ids=["English", "Russian"])
def test_our_tokenizers_ids_pass(text, gpt2_tokenizer):
    by_line = [[*gpt2_tokenizer.encode(line), 50_256] for line in text.splitlines()]
    convert(np.concatenate(by_line), "gpt2").ok()
    convert(np.array(list(text.encode())), "bytes", "--overwrite").ok()


def test_bytes_that_are_not_utf8_train_on_the_users_word():
    ids = np.array(list(RUSSIAN.encode("cp1251")))
    convert(ids, "bytes").refused("--trust-tokenizer")
    convert(ids, "bytes", "--trust-tokenizer").ok()
    train("run", "--stop-after=1", data__dataset="new").ok()


def test_only_as_many_further_ids_pass_as_the_model_has_added_tokens():
    ids = np.array([*TEXT.encode()[:500], 258])
    check_plausible(Path(), ids, "bytes", added_tokens=2)
    with pytest.raises(UserError, match="token id 258"):
        check_plausible(Path(), ids, "bytes", added_tokens=1)


def test_a_models_added_tokens_may_be_in_its_data():
    train("parent", "--stop-after=0", model__vocab_size=258).ok()
    gptlab("export", "parent", "--out", "chat", "--allow-unfinished").ok()
    Path("chat/added_tokens.json").write_text('{"<user>": 257}')
    ids = np.array([*TEXT.encode()[:9000]])
    ids[::50] = 257
    settings = write_dataset("turns", ids[3000:], ids[:3000])
    train("run", "--stop-after=1", train__init_from="chat", **settings).ok()
    gptlab("eval", "chat", "datasets/turns").ok()


def test_made_up_ids_with_the_frequencies_of_words_pass():
    ids = np.random.default_rng(0).zipf(1.3, 20_000) % 257
    assert check_plausible(Path(), ids.astype(np.uint16), "bytes") is None


@pytest.mark.parametrize("text", [TEXT, RUSSIAN], ids=["English", "Russian"])
def test_bytes_shifted_by_three_as_in_byt5_are_refused(text):
    ids = np.array(list(text.encode())) + 3
    convert(ids, "bytes").refused("do not read as text")
