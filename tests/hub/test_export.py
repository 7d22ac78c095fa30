"""Exports load in transformers, and replace nothing unasked."""

import getpass
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from support.hub import TOKEN, Repo
from support.processes import Command, Forked, gptlab
from support.reference import assert_exports_exactly, random_model
from support.runs import assert_same_run, report, snapshot, train

from gpt.hub.export import export
from gpt.inference.loading import LoadedModel
from gpt.model.registry import REGISTRY


@pytest.mark.parametrize("switches", [{}, {"tie_weights": True, "qkv_bias": True}])
@pytest.mark.parametrize("norm", REGISTRY["norm"])
def test_every_norm_exports_exactly(norm, switches):
    model_type = assert_exports_exactly(random_model(norm_type=norm, **switches))
    assert model_type == ("gpt2" if norm.endswith("layernorm") else "gptlab")


WITHOUT_GPTLAB = """
import sys
sys.modules["gpt"] = None
from transformers import AutoModelForCausalLM
try:
    AutoModelForCausalLM.from_pretrained("out")
except ValueError as error:
    print("refused", "trust_remote_code" in str(error))
"""


def test_the_cards_code_runs_without_gptlab_and_only_when_trusted():
    train("run", model__norm_type="pytorch_rmsnorm").ok()
    assert "trust_remote_code=True" in gptlab("export", "run", "--out", "out").ok().out
    usage = Path("out/README.md").read_text().split("```python")[1].split("```")[0]
    result = Command(sys.executable, "-c", WITHOUT_GPTLAB + usage).wait().ok()
    assert "refused True\nThe" in result.out


@pytest.mark.parametrize(("name", "size"), [("bytes", 257), ("gpt2", 50_257)])
def test_the_tokenizer_goes_along(name, size):
    from transformers import AutoTokenizer

    from gpt.data.tokenizer import load_tokenizer

    export(LoadedModel(random_model(vocab_size=size), name, Path()), Path("out"), "out")
    theirs, text = AutoTokenizer.from_pretrained("out"), " Héllo , 世界's\n\n\t🙂\x00"
    assert theirs(text).input_ids == load_tokenizer(name).encode(text).tolist()
    assert theirs.decode(theirs(text).input_ids) == text
    assert (theirs.eos_token_id, len(theirs)) == (size - 1, size)


def test_the_card_tells_the_run_and_nothing_private(workspace, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    train("first").ok()
    private = {
        "data__dataset": workspace / "datasets/tiny",
        "train__init_from": workspace / "first",
    }
    train("run", **private).ok()
    gptlab("export", "run", "--out", "out").ok()
    card = ModelCard.load("out/README.md")
    assert card.data.eval_results[0].metric_value == report("run")["test_loss"]
    assert "](loss.png)" in card.text
    for path in Path("out").iterdir():
        for secret in (str(workspace.parent), f"/{getpass.getuser()}", TOKEN):
            assert secret.encode() not in path.read_bytes(), path


def test_the_cards_command_reproduces_the_run():
    train("run").ok()
    gptlab("export", "run", "--out", "out").ok()
    command = "ddp_train.py recipe.yaml datasets --set train.precision=fp32\n"
    assert command in Path("out/README.md").read_text()
    gptlab("train", "out/recipe.yaml", "datasets").ok()
    assert_same_run("runs/recipe", "run")


def test_an_export_replaces_nothing_unasked():
    train("run").ok()
    gptlab("export", "run", "--out", "out").ok()
    gptlab("export", "run", "--out", "out").refused("--overwrite")
    gptlab("export", "run", "--out", "out", "--overwrite").ok()
    before = snapshot("out")
    gptlab("export", "out", "--out", "out", "--overwrite").refused("the model itself")
    assert snapshot("out") == before
    gptlab("export", "run", "--out", "run", "--overwrite").refused("other files")


def test_an_export_never_samples_an_id_that_its_tokenizer_lacks():
    from transformers import AutoModelForCausalLM

    model = random_model(vocab_size=600)
    export(LoadedModel(model, "bytes", Path()), Path("out"), "out")
    theirs, ids = AutoModelForCausalLM.from_pretrained("out"), torch.ones(50, 1, dtype=torch.int64)
    assert theirs.generate(ids, do_sample=True, max_new_tokens=10, top_k=0).max() <= 256
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
def test_an_export_that_was_edited_or_trained_on_is_not_overwritten(name):
    train("run").ok()
    gptlab("export", "run", "--out", "out").ok()
    path = Path("out", name)
    path.write_bytes(path.read_bytes().replace(b"float32", b"float16") + b"\n")
    gptlab("export", "run", "--out", "out", "--overwrite").refused(name, "edited")


@pytest.mark.parametrize("private", [False, True])
def test_a_hub_dataset_is_named_only_if_it_is_public(hub, private):
    tokens = {path.name: path.read_bytes() for path in Path("datasets/tiny").iterdir()}
    hub.repos["me/tokens"] = Repo(tokens, private=private)
    command = ("train", "tiny", "datasets", "--set=data.dataset=me/tokens")
    Forked(*command, env=hub.env).wait().ok()
    gptlab("export", "runs/tiny", "--out", "out").ok()
    assert ModelCard.load("out/README.md").data.datasets == (None if private else ["me/tokens"])


def test_a_card_does_not_give_the_test_loss_of_another_runs_report():
    train("run").ok()
    train("other", train__seed=1).ok()
    shutil.copy("other/report.json", "run")
    gptlab("export", "run", "--out", "out").ok()
    assert "not measured for this checkpoint" in Path("out/README.md").read_text()
