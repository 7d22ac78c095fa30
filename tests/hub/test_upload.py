"""Uploads through the real client, to a local stand-in for the Hub."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from support.hub import Repo
from support.processes import Command, Forked, gptlab
from support.runs import assert_same_run, report, train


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
