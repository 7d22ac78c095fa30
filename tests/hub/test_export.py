"""Exports in transformers, and uploads through the real client."""

import getpass
import json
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


def upload(hub, *args, **env):
    return Forked("upload", "run", *args, env=hub.env | env).wait()


def test_an_upload_is_one_commit_to_a_private_repo_that_eval_can_read(hub):
    train("run").ok()
    assert upload(hub, "me/model").ok().out == f"{hub.url}/me/model\n"
    repo = hub.repos["me/model"]
    assert (repo.private, repo.commits) == (True, 1)
    assert "from_pretrained('me/model')" in repo.files["README.md"].decode()
    assert not [name for name in repo.files if "optimizer" in name]
    result = Forked("eval", "me/model", "datasets/tiny", "--like=run", "--json", env=hub.env).wait()
    assert json.loads(result.ok().out)["test_loss"] == pytest.approx(report("run")["test_loss"])


def test_nothing_becomes_public_unasked(hub):
    train("run").ok()
    hub.repos["me/open"] = Repo()
    upload(hub, "me/open").refused("is public", "--public")
    assert (hub.repos["me/open"].commits, hub.blobs) == (0, {})
    upload(hub, "me/open", "--public").ok()
    upload(hub, "me/new", "--public").ok()
    assert (hub.repos["me/open"].commits, hub.repos["me/new"].private) == (1, False)


def test_each_failure_is_explained_and_trying_again_works(hub):
    train("run").ok()
    upload(hub, "me/model", HF_TOKEN="").refused("not logged in", "hf auth login")
    upload(hub, "me/model", HF_TOKEN="hf_expired").refused("does not accept", "hf auth login")
    upload(hub, "other/model").refused("no permission")
    upload(hub, "a/b/c").refused("user/name")
    hub.intercept = lambda request: "/commit/" in request.path  # hangs up without an answer
    upload(hub, "me/model").refused("same command again")
    hub.intercept = lambda request: False
    upload(hub, "me/model").ok()
    assert hub.repos["me/model"].commits == 1


def test_a_run_uploaded_with_its_state_resumes_elsewhere(hub):
    for step in (5, 12):
        train("run", "--stop-after", step).ok()
        upload(hub, "me/model", "--with-state", "--allow-unfinished").ok()
    fetch = ["download", "me/model", "--include", "run/*", "--local-dir", "fetched"]
    Command(sys.executable, "-m", "huggingface_hub.cli.hf", *fetch, env=hub.env).wait().ok()
    assert [path.name for path in Path("fetched/run/checkpoints").iterdir()] == ["step-00000012"]
    gptlab("train", "fetched/run/config.yaml", "datasets", "--run-dir", "fetched/run").ok()
    train("run").ok()
    assert_same_run("fetched/run", "run")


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


@pytest.mark.parametrize(
    "theirs", [{"model.safetensors": b"w", "config.json": b"{}"}, {"pytorch_model.bin": b"w"}]
)
def test_an_unrelated_repo_is_not_written_to_unasked(hub, theirs):
    train("run").ok()
    repo = hub.repos["me/model"] = Repo(theirs | {"notes.txt": b"mine"}, private=True)
    upload(hub, "me/model").refused("gptlab did not write", "--overwrite")
    assert repo.commits == 0
    upload(hub, "me/model", "--overwrite").ok()
    assert repo.files["notes.txt"] == b"mine"


def test_a_card_that_was_edited_on_the_hub_is_not_replaced_unasked(hub):
    train("run").ok()
    upload(hub, "me/model").ok()
    hub.repos["me/model"].files["LICENSE"] = b"mine"
    upload(hub, "me/model").ok()
    hub.repos["me/model"].files["README.md"] += b"Thanks to all."
    upload(hub, "me/model").refused("README.md", "edited", "--overwrite")


def test_another_runs_state_and_code_do_not_stay_beside_new_weights(hub):
    train("run", model__norm_type="dyt").ok()
    upload(hub, "me/model", "--with-state").ok()
    files = hub.repos["me/model"].files
    files["run/notes.txt"] = b"mine"
    upload(hub, "me/model").ok()
    assert {"modeling_gptlab.py", "run/config.yaml"} <= files.keys()
    shutil.rmtree("run")
    train("run").ok()
    upload(hub, "me/model").ok()
    assert [name for name in files if name.startswith(("run/", "modeling"))] == ["run/notes.txt"]


def test_a_later_state_is_not_replaced_by_an_earlier_one(hub):
    train("run").ok()
    upload(hub, "me/model", "--with-state").ok()
    earlier = ("upload", "run/checkpoints/step-00000010", "me/model", "--with-state")
    Forked(*earlier, env=hub.env).wait().refused("step 20", "--overwrite")
    assert hub.repos["me/model"].commits == 1


@pytest.mark.parametrize("path", ["/commit/", "/objects/batch", "/repos/create"])
@pytest.mark.parametrize("status", [400, 403])
def test_the_hubs_own_reason_is_passed_on(hub, path, status):
    train("run", train__tokens=128).ok()
    reason = "Private repository storage limit reached"
    hub.intercept = lambda r: path in r.path and (r.reply({"error": reason}, status) or True)
    assert "network" not in upload(hub, "me/model").refused(reason).err


@pytest.mark.parametrize("dataset", ["acme/mail", "{workspace}/datasets/acme/mail"])
def test_nothing_private_is_uploaded_and_the_state_still_resumes(hub, workspace, dataset):
    shutil.copytree("datasets/tiny", "datasets/acme/mail")
    Path("datasets/tiny").unlink()
    settings = {"data__dataset": dataset.format(workspace=workspace), "wandb__entity": "acme-team"}
    train("acme/first", "--stop-after", 1, **settings).ok()
    settings["train__init_from"] = dataset.format(workspace=workspace).replace("mail", "first")
    settings["train__init_from"] = settings["train__init_from"].replace("datasets/", "")
    train("run", "--stop-after", 12, **settings).ok()
    upload(hub, "me/model", "--with-state", "--allow-unfinished").ok()
    for name, content in hub.repos["me/model"].files.items():
        assert not [word for word in (b"acme", b"mail", bytes(workspace)) if word in content], name
        Path("fetched", name).parent.mkdir(parents=True, exist_ok=True)
        Path("fetched", name).write_bytes(content)
    assert ModelCard.load("fetched/README.md").data.datasets is None

    gptlab("train", "fetched/run/config.yaml", "datasets", "--run-dir", "fetched/run").ok()
    train("run", **settings).ok()
    assert_same_run("fetched/run", "run")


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
