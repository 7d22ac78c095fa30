"""Configs as people type them."""

from pathlib import Path

import pytest
from support.processes import ROOT, gptlab, torchrun
from support.runs import resolved

from gpt.config import load_config
from gpt.config.reference import reference_page
from gpt.config.shipped import shipped
from gpt.optim.schedule import Schedule


def dry_run(content, *options):
    Path("mine.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return gptlab("train", "mine", "datasets", "--dry-run", *options)


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_config_loads_and_is_listed(name):
    assert Schedule.of(resolved(name)).steps > 0
    assert load_config(f"{name}.yaml") == load_config(name)
    assert any(len(line.split()) > 1 for line in gptlab("configs").out.splitlines() if name in line)


def test_the_reference_page_is_the_schemas():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == reference_page(), "run: python -m gpt.config.reference > docs/settings.md"


@pytest.mark.parametrize(
    "content",
    [
        b"train:\n  learning_rate: 1e-3\n  tokens: 3.2e9\n",
        b"train: {learning_rate: 0.001, tokens: 3_200_000_000}",
        b"\xef\xbb\xbftrain:\r\n\r\n  learning_rate: 1E-3  # peak\r\n  tokens: '3200000000'\r\n",
        b"---\nmodel:\nTrain.Learning_Rate: .001\ntrain.tokens: 32e8\n",
        "train: {learning_rate: 1e-3, tokens: 3.2e+9}".encode("utf-16"),
    ],
)
@pytest.mark.parametrize("name", ["mine", "mine.yml"])
def test_spellings_of_one_config(content, name):
    Path("mine.yml").write_bytes(content)
    assert (load_config(name).train.learning_rate, load_config(name).train.tokens) == (1e-3, 3.2e9)


def test_extends_is_relative_to_the_file_and_overrides_win():
    Path("deep").mkdir()
    Path("deep/base.yaml").write_text("extends: quickstart\ntrain: {seed: 1, batch_size: 4}")
    Path("deep/arm.yaml").write_text("extends: base\ntrain: {seed: 2, weight_decay: 0.5}")
    config = load_config("deep/arm", ["train.weight_decay=1e-1", "data.test={tokens: 1e3}"])
    assert (config.train.seed, config.train.batch_size, config.train.weight_decay) == (2, 4, 0.1)
    assert (config.model.vocab_size, config.data.test.tokens) == (257, 1000)


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("train: {learning_rat: 1}", ["Did you mean train.learning_rate?"]),
        ("norm_type: no_norm", ["Did you mean model.norm_type?"]),
        ("model: {norm_type: pytorch_rms}", ["Did you mean pytorch_rmsnorm?"]),
        ("extends: quikstart", ["Did you mean quickstart?"]),
        ("train:\n  seed: 1\n  seed: 2", ["line 3", "duplicate key seed"]),
        ("train: {seed: 1}\ntrain.seed: 2", ["duplicate key train.seed"]),
        ("extends: mine.yaml", ["cycle"]),
        ("model: {n_heads: 7}", ["model.n_heads", "model.emb_dim", "12"]),
        ("train: {learning_rate: .nan}", ["train.learning_rate"]),
        ("train: {learning_rate: nan}", ["train.learning_rate", "finite"]),
        ("train: {learning_rate: -1e-3}", ["train.learning_rate"]),
        ("train: {batch_size: 1.5}", ["train.batch_size", "whole number"]),
        ("train: {tokens: 1e999999}", ["train.tokens"]),
        ("data: {test: {start: 5}}", ["data.test.tokens is missing"]),
        ("train:\n\tseed: 1", ["line 2", "spaces"]),
        ("- a\n- b", ["key: value"]),
        (b"# caf\xe9", ["UTF-8"]),
        pytest.param("a: " + "[" * 5000, ["16 levels"], id="deep"),
        ("a: &a [*a]", ["16 levels"]),
        pytest.param(BOMB, ["10,000 values"], id="aliases"),
        pytest.param("#" * 70_000, ["64 KiB"], id="large"),
    ],
)
def test_a_bad_config_gets_one_message_with_the_file_and_the_key(content, words):
    dry_run(content).refused("mine", *words)


def test_a_bad_override_is_blamed_and_not_the_file():
    dry_run("train: {seed: 1}", "--set", "train.seed=x").refused("--set", "train.seed")
    dry_run("", "--set", "train.seed").refused("KEY=VALUE")
    gptlab("train", "cpu_small", "datasets").refused("Did you mean cpu-small?")


def test_under_torchrun_the_message_comes_once():
    result = torchrun(ROOT / "ddp_train.py", "tiny", "datasets", "--set", "train.sed=1").wait()
    assert result.err.count("Did you mean train.seed?") == 1


@pytest.mark.parametrize(
    "content", ["", "\ufeff\r\n", "# extends: quickstart\n", "{}", "---\n", "model:\ntrain: {}"]
)
def test_a_config_without_settings_is_refused(content):
    dry_run(content).refused("mine.yaml holds no settings")
    Path("child.yaml").write_text("extends: mine\ntrain.seed: 1")
    gptlab("configs", "child").refused("mine.yaml holds no settings")
