"""gptlab convert, on files that are written as the other tools write them."""

from pathlib import Path

import numpy as np
import pytest
from support.processes import gptlab
from support.runs import report, train
from support.texts import tokens

IDS = np.random.default_rng(0).integers(0, 50_257, 12_000).astype("<u2")


def llm_c(ids, magic=20240520, version=1):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + ids.tobytes()


WRITERS = {
    "nanogpt": lambda path, ids: ids.tofile(f"{path}.bin"),
    "llm.c": lambda path, ids: Path(f"{path}.bin").write_bytes(llm_c(ids)),
    "build-nanogpt": np.save,
    "wide-npy": lambda path, ids: np.save(path, ids.astype(">i8")),
}


def convert(*options):
    return gptlab("convert", "--train", "train_*", "--out", "datasets/out", *options)


@pytest.mark.parametrize("tool", WRITERS)
def test_shards_are_joined_in_order_and_can_be_trained_on(tool, monkeypatch):
    monkeypatch.setattr("gpt.data.prepare.convert.BLOCK_TOKENS", 300)
    held_out, *shards = np.split(IDS, 12)
    WRITERS[tool]("val_0", held_out)
    for number, shard in enumerate(shards):
        WRITERS[tool](f"train_{number}", shard)
    convert("--validation", "val_*").ok()
    assert np.array_equal(tokens("train", "datasets/out"), IDS[1000:])
    assert np.array_equal(tokens("validation", "datasets/out"), held_out)
    convert().refused("--overwrite")
    if tool == "llm.c":
        slices = {"data__validation": "null", "data__test": "null", "train__tokens": 128}
        train("run", data__dataset="out", data__tokenizer="gpt2", **slices).ok()
        assert report("run")["test_loss"] > 10


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (IDS.tobytes()[:-1], ["should have"]),
        (llm_c(IDS)[:-2], ["should have"]),
        (llm_c(IDS.astype("<u4"), 20240801, 7), ["version 7"]),
        (IDS.astype("<u4").tobytes(), ["16 bits"]),
        ((IDS | 0xF000).tobytes(), ["tokenizer lacks"]),
        ((IDS % 65).tobytes(), ["characters", "--tokenizer"]),
        (b"First Citizen:\nBefore we proceed any further, hear me", ["gptlab prepare"]),
        (b"version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
        (b"\x93NUMPY\x01\0", ["damaged"]),
        (b"", ["no tokens"]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_is_not_gpt2s_tokens_is_refused(content, words):
    Path("train_0.bin").write_bytes(content)
    convert().refused(*words)
    assert [path.name for path in Path("datasets").iterdir()] == ["tiny"]


def test_globs_must_be_quoted_match_and_not_overlap():
    IDS.tofile("train_0.bin")
    convert("--validation", "*.bin").refused("both match")
    convert("--validation", "val_*").refused("matches no file")
    convert("train_1.bin").refused("quotes")


def test_other_commands_point_to_it():
    train("run", "--stop-after", 0).ok()
    Path("datasets/owt").mkdir()
    IDS.tofile("datasets/owt/train.bin")
    for options in ([], ["--dry-run"]):
        train("new", *options, data__dataset="owt").refused("gptlab convert")
    for source in ("datasets/owt", "datasets/owt/train.bin"):
        gptlab("eval", "run", source).refused("gptlab convert")
        gptlab("prepare", source, "--out", "out").refused("gptlab convert")


def test_eval_passes_over_a_token_file_among_texts():
    train("run", "--stop-after", 0).ok()
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("Some text to score.")
    alone = gptlab("eval", "run", "notes").ok().out
    IDS.tofile("notes/train.bin")
    result = gptlab("eval", "run", "notes").ok()
    assert result.out == alone
    assert "train.bin" in result.err
