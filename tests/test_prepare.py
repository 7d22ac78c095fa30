"""gptlab prepare, on files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import re
import signal
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from safetensors.numpy import load_file
from support.hub import Repo
from support.processes import Forked, gptlab

from gpt.data import pieces, spool
from gpt.data.tokenizer import GPT2_REPO, GPT2_REVISION, gpt2_file

TEXTS = ["One, two;\n\n“three”", 'Say "hi"\tto 世界 🙂', "a <|endoftext|> stays text"]
MANY = [f"{number} {text[:700]}" for number in range(8) for text in topics.values()]


def prepare(*args, out="out", fraction=0):
    return gptlab(
        "prepare", "--tokenizer=bytes", f"--validation-fraction={fraction}", "--out", out, *args
    )


def tokens(side="train", out="out"):
    return load_file(f"{out}/{side}.safetensors")["tokens"]


def documents(side="train", out="out"):
    ids = tokens(side, out)
    parts = np.split(ids, np.flatnonzero(ids == 256) + 1)
    return [bytes(part[part < 256].tolist()).decode() for part in parts if len(part)]


def contents(out):
    return {path.name: path.read_bytes() for path in Path(out).iterdir()}


def json_lines(texts, key="text"):
    return "".join(json.dumps({"id": 1, key: text}) + "\n" for text in texts).encode()


def table(header=("id", "text"), **dialect):
    writer = csv.writer(file := io.StringIO(), **dialect)
    writer.writerows([header, *enumerate(TEXTS)])
    return file.getvalue().encode()


def parquet(texts, key="text"):
    pyarrow.parquet.write_table(pyarrow.table({key: texts}), file := io.BytesIO())
    return file.getvalue()


def windows(content):
    return b"\xef\xbb\xbf" + content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


SAVED = {
    "clean.jsonl": json_lines(TEXTS),
    "windows.JSONL": windows(json_lines(TEXTS, "Text").replace(b"}\n", b"}\n\n")),
    "a.jsonl.gz": gzip.compress(json_lines(TEXTS)),
    "a.jsonl.bz2": bz2.compress(json_lines(TEXTS)),
    "a.csv.xz": lzma.compress(table()),
    "a.jsonl.zst": pyarrow.compress(json_lines(TEXTS), "zstd", asbytes=True),
    "clean.csv": table(),
    "excel.csv": windows(table(("ID", "Text"), delimiter=";")) + b";\r\n\r\n",
    "titled.csv": b"My notes, exported\n\n" + table(),
    "typed.csv": re.sub(rb"(?m)^(id|\d),", rb"\1, ", table()),
    "a.tsv": table(delimiter="\t"),
    "a.parquet": parquet(TEXTS, "Text"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_documents(name):
    Path(name).write_bytes(SAVED[name])
    prepare(name).ok()
    assert documents() == TEXTS


@pytest.mark.parametrize("sources", [["notes"], ["notes/**/*.txt"], ["notes", "notes/0.txt"]])
def test_folders_and_globs_give_a_document_per_file(sources):
    Path("notes/deeper").mkdir(parents=True)
    for name, text in zip(["0.txt", "1.txt", "deeper/2.txt"], TEXTS):
        Path("notes", name).write_bytes(windows(text.encode()))
    Path("notes/.DS_Store").write_bytes(b"\0")
    Path("notes/photo.jpg").write_bytes(b"\xff\xd8")
    result = prepare(*sources).ok()
    assert documents() == TEXTS
    assert ("photo.jpg" in result.err) == ("notes" in sources)


def test_empty_documents_are_counted_in_the_record():
    Path("a.jsonl").write_bytes(json_lines([None, "", "abc", " \n"]))
    prepare("a.jsonl").ok()
    record = json.loads(Path("out/gptlab-dataset.json").read_text())
    facts = {"tokenizer": "bytes", "sources": ["a.jsonl"], "documents": 1, "empty_documents": 3}
    assert (facts | {"train_tokens": 4, "validation_tokens": 0}).items() <= record.items()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"fine\ncaf\xe9", ["line 2", "--encoding"]),
        ("a.txt", "wide".encode("utf-16"), ["--encoding"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', ["line 2", "broken JSON"]),
        ("a.jsonl", b'{"body": "a", "id": 1}', ["'body', 'id'", "--text-column"]),
        ("a.jsonl", b'{"text": 5}', ["line 1", "--text-column"]),
        ("a.jsonl", b'{"text": "\\ud800"}', ["line 1", "surrogate"]),
        ("a.csv", b"id,body\n1,a", ["'id', 'body'", "--text-column"]),
        ("a.csv", b"id,text\n1,a, b", ["line 2", "quotes"]),
        ("a.csv", b'id,text\n1,"open\n2,b', ["line 2", "quote"]),
        ("a.parquet", parquet(["a"], "body"), ["'body'", "--text-column"]),
        ("a.parquet", b"PAR1", ["Cannot read"]),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], ["Cannot read"]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_input_names_the_place_and_the_remedy_and_leaves_no_dataset(name, content, words):
    Path(name).write_bytes(content)
    prepare(name).refused(name, *words)
    assert not Path("out").exists()


def test_the_remedies_work():
    Path("a.csv").write_bytes("id,body\n1,café".encode("cp1252"))
    prepare("a.csv", "--encoding", "cp1252", "--text-column", "body").ok()
    assert documents() == ["café"]


@pytest.fixture(scope="module")
def their_encode():
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(GPT2_REPO, revision=GPT2_REVISION)
    return lambda text: theirs(text, split_special_tokens=True, verbose=False).input_ids


def test_ids_are_hugging_faces_with_an_end_after_each_document(their_encode):
    texts = [*TEXTS, "\n".join(topics.values())]
    Path("a.jsonl").write_bytes(json_lines(texts))
    prepare("a.jsonl", "--tokenizer=gpt2", "--vocabulary", gpt2_file("vocab.json").parent).ok()
    assert tokens().tolist() == [i for text in texts for i in [*their_encode(text), 50_256]]
    assert (tokens() == 50_256).sum() == len(texts)


def test_cutting_changes_no_id(their_encode, gpt2_tokenizer):
    rng = random.Random(0)
    atoms = [*" \n\t\r\u00a0\u3000\x1c\x85a1.,'\"/_。世é\u0301²", "'s", "'ll", "  ", "\n\n", " the"]
    for _ in range(1500):
        text = "".join(rng.choices(atoms, k=30))
        cut = list(pieces.cut([text[:11], text[11:]], rng.randint(1, 6)))
        assert "".join(cut) == text
        assert [i for piece in cut for i in gpt2_tokenizer.encode(piece)] == their_encode(text)


def test_a_million_spaces_round_trip(gpt2_tokenizer):
    text = " " * 1_000_000 + "x"
    assert gpt2_tokenizer.to_bytes(gpt2_tokenizer.encode(text)) == text.encode()


def test_workers_change_nothing_and_equal_documents_stay_on_one_side():
    Path("a.jsonl").write_bytes(json_lines(MANY + MANY))
    prepare("a.jsonl", "--workers=1", fraction=0.1).ok()
    prepare("a.jsonl", "--workers=5", fraction=0.1, out="five").ok()
    assert contents("out") == contents("five")
    assert sorted(documents() + documents("validation")) == sorted(MANY + MANY)
    assert not set(documents()) & set(documents("validation"))
    assert len(tokens("validation")) / len(tokens()) == pytest.approx(1 / 9, 0.02)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_documents_still_give_a_usable_split(count):
    texts = [letter * 10_000 for letter in "abc"[:count]]
    Path("a.jsonl").write_bytes(json_lines(texts))
    prepare("a.jsonl", fraction=0.1).ok()
    assert len(tokens()) + len(tokens("validation")) == 10_001 * count
    assert 0.05 <= len(tokens("validation")) / (10_001 * count) <= 0.4


def test_a_dataset_is_replaced_only_when_asked_and_other_files_never():
    Path("a.txt").write_text("first")
    prepare("a.txt").ok()
    Path("a.txt").write_text("second")
    prepare("a.txt").refused("--overwrite")
    assert documents() == ["first"]
    prepare("a.txt", "--overwrite").ok()
    assert documents() == ["second"]
    Path("out/notes.md").touch()
    prepare("a.txt", "--overwrite").refused("notes.md")


def die_after_the_second_save():
    save, saves = spool._save, []

    def counted(*args):
        if len(saves) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        saves.append(save(*args))

    spool.SECONDS_BETWEEN_SAVES, spool._save = 0, counted


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_killed_job_continues_to_the_same_bytes(name):
    Path(name).write_bytes(json_lines(MANY * 4))
    command = ["prepare", name, "--tokenizer=bytes", "--out"]
    gptlab(*command, "unbroken").ok()
    Forked(*command, "out", before=die_after_the_second_save).wait().ok(-signal.SIGKILL)
    assert not Path("out").exists()
    assert "Continuing" in gptlab(*command, "out").ok().err
    assert contents("out") == contents("unbroken")
    assert not list(Path().glob(".*"))


def test_a_hub_dataset_is_streamed_by_subset_and_split_up_to_a_limit(hub):
    card = "---\nconfigs:\n- config_name: small\n  data_files:\n  - {split: dev, path: s/*}\n---\n"
    shards = {f"s/{i}.parquet": parquet([f"{i}{j}" * 50 for j in range(4)]) for i in range(3)}
    hub.repos["me/text"] = Repo({"README.md": card.encode(), "other.parquet": b"", **shards})
    options = ["--subset=small", "--split=dev", "--revision=main", "--max-tokens=6e2"]
    options += ["--tokenizer=bytes", "--validation-fraction=0", "--out=out"]
    Forked("prepare", "me/text", *options, env=hub.env).wait().ok()
    assert [text[:2] for text in documents()] == ["00", "01", "02", "03", "10", "11"]
    assert hub.repos["me/text"].sha in Path("out/gptlab-dataset.json").read_text()
