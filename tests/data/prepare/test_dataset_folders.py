"""Which files of a folder are read: one split of a dataset, and all of anything else."""

import shutil
from pathlib import Path

import pytest
from support.processes import gptlab
from support.runs import train
from support.texts import TEXTS, documents, json_lines, parquet, prepare


def write_files(folder, files):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


FILES = {f"notes/{number}.txt": text.encode() for number, text in enumerate(TEXTS)}
CLONE = {
    "README.md": b"# A dataset",
    ".gitattributes": b"*.jsonl filter=lfs",
    "data/train.jsonl": json_lines(TEXTS),
    "data/test.jsonl": json_lines(["held out"]),
}
CARD = b"---\nconfigs:\n- config_name: x\n  data_files:\n  - {split: train, path: a.jsonl}\n"


@pytest.mark.parametrize(
    "files",
    [
        CLONE,
        {"wikiTrain.jsonl": json_lines(TEXTS), "wikiTest.txt": b"held out"},
        {"traindata.jsonl": json_lines(TEXTS), "testdata.jsonl": json_lines(["held out"])},
        {"train/0.parquet": parquet(TEXTS), "test/0.parquet": parquet(["held out"])},
        {f"train/{n}": c for n, c in FILES.items()} | {"test.txt": b"held out", "LICENSE": b"MIT"},
        {
            "README.md": CARD + b"  - {split: test, path: b.jsonl}\n---\n",
            "a.jsonl": json_lines(TEXTS),
            "b.jsonl": json_lines(["held out"]),
        },
        None,
    ],
)
def test_a_datasets_folder_gives_one_split(files):
    if files:
        write_files("set", files)
    else:
        import datasets

        sides = {"train": TEXTS, "test": ["held out"]}
        saved = {side: datasets.Dataset.from_dict({"text": text}) for side, text in sides.items()}
        datasets.DatasetDict(saved).save_to_disk("set", num_shards={"train": 2, "test": 1})
    prepare("set").ok()
    prepare("set", "--split=test", out="test").ok()
    assert (documents(), documents(out="test")) == (TEXTS, ["held out"])
    prepare("set", "--split=trian", out="none").refused("Did you mean train?")


def test_notes_that_are_named_like_splits_are_all_read():
    write_files(
        "notes", dict.fromkeys(["README.md", "train.txt", "test.md", "a.txt", "b.txt"], b"x")
    )
    prepare("notes").ok()
    assert len(documents()) == 5


def test_a_dataset_among_other_texts_gives_its_split_and_they_are_all_read():
    names = ["books/a.txt", "books/blood-test.txt", "wiki/test.txt", "wiki/train.txt"]
    write_files("all", {name: name.encode() for name in names})
    assert "wiki/test.txt" in prepare("all").ok().err
    assert documents() == [*names[:2], names[3]]
    prepare("all/books/a.txt", "--split=test", out="none").refused("no splits")


def test_a_loading_script_is_no_text():
    script = b"import datasets\nclass Set(datasets.GeneratorBasedBuilder): ...\n"
    write_files("set", {"README.md": b"# Set", "set.py": script})
    prepare("set").refused("loading script", "refs/convert/parquet")


SPLITS = {"train.txt": b"trained on", "test.txt": b"held out"}
SCRIPT = {"download.sh": b"#!/bin/sh\n# Fetches the two files, and is longer than both.\n"}


@pytest.mark.parametrize(
    "files",
    [
        SPLITS | SCRIPT,
        SPLITS | {"vocab.txt": b"word\n" * 50_000},
        SPLITS | SCRIPT | {"dataset_infos.json": b'{"default": {}}'},
        SPLITS | {"urls.txt": b"where the two files came from", "docs/notes.md": b"A note"},
        {f"data/{name}": content for name, content in SPLITS.items()} | SCRIPT,
        {"train/a.txt": b"trained on", "test/b.txt": b"held out", "labels.txt": b"good bad"},
        {"wiki.train.raw": b"trained on", "wiki.test.raw": b"held out", "stats.csv": b"a,b"},
        {"train_large.txt": b"trained on", "test.txt": b"held out"} | SCRIPT,
    ],
    ids=" ".join,
)
def test_stray_files_do_not_hide_the_splits(files):
    write_files("set", files)
    for source in ("set", shutil.make_archive("set", "zip", "set")):
        assert "left out" in prepare(source, "--overwrite").ok().err
        prepare(source, "--split=test", "--overwrite", out="test").ok()
        assert (documents(), documents(out="test")) == (["trained on"], ["held out"])


@pytest.mark.parametrize("name", ["heldout", "held_out", "held-out", "heldOut", "holdout"])
def test_a_held_out_file_is_a_split(name):
    write_files("set", {"train.txt": b"trained on", f"{name}.txt": b"held out"})
    prepare("set").ok()
    prepare("set", "--split", name, out="test").ok()
    assert (documents(), documents(out="test")) == (["trained on"], ["held out"])


@pytest.mark.parametrize(
    "files",
    [
        SPLITS | {"input.txt": b"everything " * 9000},
        {"train.txt": b"trained on", "unseen.txt": b"held out"},
        {"train_large.txt": b"trained on", "test_small.txt": b"held out", "more.txt": b"either"},
    ],
    ids=" ".join,
)
def test_a_folder_that_may_or_may_not_be_a_dataset_is_refused_and_both_remedies_work(files):
    write_files("set", files)
    prepare("set").refused(list(files)[-1], "--split train", "'set/*'")
    prepare("set", "--split=train").ok()
    assert documents() == ["trained on"]
    prepare("set/*", out="all").ok()
    assert len(documents(out="all")) == len(files)


@pytest.mark.parametrize(
    "names",
    [
        ["a-long-diary.txt", "a-longer-letter.txt", "blood-test.txt", "train-journey.txt"],
        ["main.py", "requirements-dev.txt", "requirements-test.txt"],
    ],
)
def test_a_split_word_in_the_names_of_other_files_leaves_nothing_out(names):
    write_files("notes", {name: name.encode() for name in names})
    prepare("notes").ok()
    assert documents() == names


def test_metadata_is_left_out_of_a_folder_without_splits():
    write_files("set", {"corpus.txt": b"All of it.", "dataset_infos.json": b'{"default": {}}'})
    prepare("set").ok()
    assert documents() == ["All of it."]


def test_eval_scores_one_split_of_a_folder_with_a_stray_file():
    train("run", "--stop-after", 0).ok()
    write_files("set", SPLITS | SCRIPT)
    alone = gptlab("eval", "run", "set/test.txt").ok().out
    assert gptlab("eval", "run", "set", "--split=test").ok().out == alone
