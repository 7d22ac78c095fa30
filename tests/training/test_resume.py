"""Running the same command again is always the right thing to do."""

import json
import os
import shutil
import weakref
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support.processes import Forked, gptlab, run_ranks
from support.runs import (
    assert_close_runs,
    assert_same_run,
    metrics,
    report,
    saved_steps,
    snapshot,
    train,
    train_args,
    wait_for_step,
)

from gpt import files
from gpt.inference.loading import load_model
from gpt.records import checkpoint
from gpt.records.run_folder import RunFolder
from gpt.training.checkpointing import checkpointer

DROPOUT = {"model__drop_rate": 0.1, "train__microbatch_size": 2}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resumed_run_ends_in_the_same_bytes(precision):
    settings = {**DROPOUT, "train__precision": precision}
    train("unbroken", **settings).ok()
    for step in (0, 7, 10):
        assert "without --stop-after" in train("run", "--stop-after", step, **settings).ok().out
        assert (report("run")["status"], report("run")["steps"]) == ("stopped", step)
    assert "Resuming from step 10" in train("run", **settings).ok().err
    assert_same_run("run", "unbroken")
    assert metrics("run", "seconds") == sorted(metrics("run", "seconds"))  # the clock goes on
    ours, theirs = (Path(run, "checkpoints/latest") for run in ("run", "unbroken"))
    optimizer = "optimizer.safetensors"  # which holds fp16's loss scale too
    assert (ours / optimizer).read_bytes() == (theirs / optimizer).read_bytes()


@pytest.mark.parametrize("ranks", [2, 4])
def test_so_does_one_on_several_ranks(ranks):
    run_ranks(ranks, *train_args("unbroken", **DROPOUT))
    run_ranks(ranks, *train_args("run", "--stop-after", 7, **DROPOUT))
    run_ranks(ranks, *train_args("run", **DROPOUT))
    assert_same_run("run", "unbroken")


def test_other_ranks_and_microbatches_continue_on_the_same_tokens():
    train("unbroken").ok()
    run_ranks(2, *train_args("run", "--stop-after", 6))
    train("run", "--stop-after", 13, train__microbatch_size=2).ok()
    run_ranks(4, *train_args("run"))
    assert_close_runs("run", "unbroken")


def test_tied_weights_saved_under_ddp_load_into_a_plain_model_still_tied():
    run_ranks(2, *train_args("run", model__tie_weights=True, model__init="gpt2"))
    model = load_model("run/checkpoints/latest").model
    assert model.head is None  # so the embeddings are the only copy
    assert load_file("run/checkpoints/latest/model.safetensors").keys() == model.state_dict().keys()


def test_a_finished_run_prints_its_report_and_changes_nothing():
    first = train("run").ok()
    before = snapshot("run")
    assert train("run").ok().out == first.out
    assert snapshot("run") == before


def test_a_run_that_was_cut_off_before_its_report_writes_it():
    train("run").ok()
    earlier = report("run")
    Path("run/report.json").unlink()
    train("run").ok()
    assert report("run") == earlier | {"resumed": True}


@pytest.mark.parametrize("options", [(), ("--stop-after", 5)])
def test_another_experiment_is_refused_by_its_keys(options):
    train("run", *options).ok()
    before = snapshot("run")
    refusal = train("run", train__seed=1, model__norm_type="no_norm")
    refusal.refused("train.seed was 42", "model.norm_type", "--run-dir")
    assert snapshot("run") == before


def test_changed_data_is_refused_and_moved_data_is_not():
    train("run", "--stop-after", 5).ok()
    shutil.copytree("datasets/tiny", "datasets/moved")
    train("run", "--stop-after", 6, data__dataset="moved").ok()
    with Path("datasets/moved/train.safetensors").open("r+b") as file:
        file.seek(30_000)
        file.write(b"\1\0")
    train("run", data__dataset="moved").refused("fingerprint of train.safetensors", "--run-dir")


def test_somebody_elses_folder_is_left_alone():
    Path("mine").mkdir()
    Path("mine/report.md").write_text("my notes")
    train("mine").refused("report.md", "--run-dir")
    assert Path("mine/report.md").read_text() == "my notes"


def test_a_folder_in_use_is_refused_until_its_process_dies():
    long = {"train__tokens": 400_000}
    first = Forked(*train_args("run", **long))
    wait_for_step("run", 1)
    train("run", **long).refused(f"in use by process {first.pid}", "--run-dir")
    first.kill()
    first.wait()
    train("run", "--stop-after", 1, **long).ok()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("model.safetensors", flip_a_byte),
        ("optimizer.safetensors", lambda path: os.truncate(path, 1000)),
        ("metrics.jsonl", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_is_set_aside(name, harm):
    train("unbroken").ok()
    train("run", "--stop-after", 15).ok()
    harm(Path("run/checkpoints/step-00000015", name))
    said = train("run").ok().err
    assert f"step-00000015 is damaged: {name}" in said
    assert "Resuming from step 10" in said
    assert Path("run/checkpoints/damaged-1-step-00000015").is_dir()
    assert_same_run("run", "unbroken")


def test_a_checkpoint_from_a_later_release_is_refused_and_kept():
    train("run", "--stop-after", 5).ok()
    manifest = Path("run/checkpoints/latest/checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    train("run").refused("format 99", "Upgrade")
    assert saved_steps("run") == [5]


@pytest.mark.parametrize("keep_best", [True, False])
def test_the_newest_and_the_best_are_kept(keep_best):
    # One validation sequence and a high constant rate, so that the best is not among the last.
    noisy = {"data__validation__tokens": 16, "train__learning_rate": 0.05, "train__tokens": 5120}
    noisy |= {"train__final_lr_fraction": 1, "train__checkpoint_interval": 1}
    train("run", **noisy, train__keep_best=keep_best).ok()
    losses = metrics("run", "val_loss")
    best = 1 + losses.index(min(losses))
    assert best < 38
    assert saved_steps("run") == [best] * keep_best + [38, 39, 40]
    assert Path("run/checkpoints/latest").readlink() == Path("step-00000040")
    if keep_best:
        assert Path("run/checkpoints/best").readlink() == Path(f"step-{best:08}")


@pytest.mark.parametrize(
    "how", [{"symlinks": True}, {}, {"ignore": shutil.ignore_patterns("latest", "best")}]
)
def test_a_copy_resumes_whatever_became_of_its_links(how):
    train("run", "--stop-after", 12).ok()
    shutil.copytree("run", "copy", **how)
    train("run").ok()
    assert "Resuming from step 12" in train("copy").ok().err
    assert_same_run("copy", "run")


def test_room_is_checked_before_the_first_step(monkeypatch):
    monkeypatch.setattr(files, "free_space", lambda path: 100_000)
    train("run").refused("disk of run", "0.1 MiB free")
    assert not Path("run/metrics.jsonl").exists()


def test_resuming_holds_one_saved_tensor_at_a_time(monkeypatch):
    """That is all the memory that a resumed run needs beyond a fresh one's."""
    train("run", "--stop-after", 5).ok()
    read, held, counts = checkpointer.read_tensors, weakref.WeakValueDictionary(), []

    def watched(path):
        for name, tensor in read(path):
            counts.append(len(held))
            held[name] = tensor
            yield name, tensor

    monkeypatch.setattr(checkpointer, "read_tensors", watched)
    train("run").ok()
    assert max(counts) == 1
    assert not held


@pytest.mark.parametrize("links", [["latest", "best"], ["best"]])
def test_a_copy_with_only_the_linked_checkpoints_resumes_from_them(links):
    train("run", "--stop-after", 12).ok()
    for name in links:
        shutil.copytree(f"run/checkpoints/{name}", f"copy/checkpoints/{name}")
    for name in ("config.yaml", "metrics.jsonl"):
        shutil.copy(f"run/{name}", "copy")
    assert load_model("copy").manifest.step == 12
    assert "Resuming from step 12" in train("copy").ok().err
    train("run").ok()
    assert_same_run("copy", "run")


@pytest.mark.parametrize(
    ("key", "value"), [("model.n_experts", 6), ("train.precision", "fp8"), ("parts.norm", "lp")]
)
def test_a_setting_from_another_branch_is_named_and_is_no_damage(key, value):
    train("run", "--stop-after", 15).ok()
    Path("run/report.json").unlink()
    section, name = key.split(".")
    for path in Path("run/checkpoints").glob("step-*/checkpoint.json"):
        manifest = json.loads(path.read_text())
        manifest["config"].setdefault(section, {})[name] = value
        path.write_text(json.dumps(manifest))
    before = snapshot("run")
    train("run").refused(key.removesuffix(".norm"), "does not know")
    gptlab("sample", "run").refused(key.removesuffix(".norm"), "does not know")
    assert snapshot("run") == before


def test_a_run_without_its_checkpoints_says_so_and_keeps_its_records():
    train("run", "--stop-after", 15).ok()
    logged = Path("run/metrics.jsonl").read_bytes()
    shutil.rmtree("run/checkpoints")
    assert "Steps 1 to 15 are done again" in train("run").ok().err
    assert Path("run/earlier-1-metrics.jsonl").read_bytes() == logged


@pytest.mark.parametrize(
    "harm",
    [
        shutil.rmtree,
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: os.truncate(folder / "model.safetensors", 999),
    ],
)
def test_a_finished_run_that_lost_its_final_weights_redoes_only_the_missing_steps(harm):
    train("run").ok()
    shutil.copytree("run", "whole", symlinks=True)
    harm(Path("run/checkpoints/step-00000020"))
    gptlab("export", "run", "--out", "out").refused("redo the missing steps")
    said = train("run").ok().err
    assert "final weights are missing or damaged" in said
    assert "Steps 11 to 20 are done again" in said
    assert_same_run("run", "whole")


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors"])
@pytest.mark.parametrize("change", ["lacks", "adds", "reshapes"])
def test_a_checkpoint_whose_tensors_are_not_the_models_is_refused(file, change):
    train("run", "--stop-after", 5).ok()
    folder = Path("run/checkpoints/step-00000005")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    name = next(name for name in tensors if name.startswith("final_norm.bias"))
    tensor = tensors[name].clone() if change == "adds" else tensors.pop(name)
    tensors |= {"lacks": {}, "adds": {name + "2": tensor}, "reshapes": {name: tensor[:1]}}[change]
    save_file(tensors, folder / file)
    checkpoint.seal(folder, checkpoint.read_manifest(folder))
    run_ranks(2, *train_args("run"), status=2).refused(file, name)


def test_a_checkpoint_that_a_user_has_added_to_is_not_pruned():
    keep_one = {"train__keep_checkpoints": 1, "train__keep_best": False}
    train("run", "--stop-after", 5, **keep_one).ok()
    Path("run/checkpoints/latest/notes.txt").write_text("mine")
    train("run", **keep_one).ok()
    assert saved_steps("run") == [5, 20]


def test_lost_metrics_are_read_from_the_checkpoint():
    train("run").ok()
    os.truncate("run/metrics.jsonl", 500)
    assert len(RunFolder(Path("run")).metrics()) == 20
    Path("run/metrics.jsonl").unlink()
    assert len(RunFolder(Path("run")).metrics()) == 20
