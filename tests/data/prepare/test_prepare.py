"""gptlab prepare: its tokens, its split and its output."""

import os
import random
import re
import signal
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from support.hub import Repo
from support.processes import Forked, gptlab
from support.texts import TEXTS, documents, json_lines, parquet, prepare, tokens

from gpt.data import text_pieces
from gpt.data.prepare import spool
from gpt.data.tokenizer import GPT2_REPO, GPT2_REVISION, gpt2_file, load_tokenizer

WORDS = sorted(set(re.findall("[a-z]+", "".join(topics.values()))))
MANY = [f"{number} {text[:700]}" for number in range(8) for text in topics.values()]


def contents(out):
    return {path.name: path.read_bytes() for path in Path(out).iterdir()}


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
        cut = list(text_pieces.cut([text[:11], text[11:]], rng.randint(1, 6)))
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


def words(letters, length, rng):
    return "".join(rng.choices(letters, k=length))


def share_of(letters, ids):
    return np.isin(ids, list(letters.encode())).mean()


@pytest.mark.parametrize("sizes", [[400_000], [370_000, 130_000], [200_000] * 3])
def test_of_a_few_books_a_little_of_each_is_held_out(sizes):
    rng, alphabets = random.Random(0), ["ab ", "cd.", "ef,"]
    Path("a.jsonl").write_bytes(json_lines(map(words, alphabets, sizes, [rng] * 3)))
    prepare("a.jsonl", fraction=0.01).ok()
    assert len(tokens()) + len(tokens("validation")) == sum(sizes) + len(sizes)
    assert len(tokens("validation")) / sum(sizes) == pytest.approx(0.01, 0.1)
    for letters, size in zip(alphabets, sizes):
        assert share_of(letters, tokens()) == pytest.approx(size / sum(sizes), 0.03)
        assert share_of(letters, tokens("validation")) > 0


@pytest.mark.parametrize("seed", range(4))
def test_both_sides_and_both_slices_resemble_the_corpus(seed):
    rng = random.Random(seed)
    books = [words("abc ", rng.randint(40_000, 120_000), rng) for _ in range(30)]
    logs = [words("0123", 200, rng) for _ in range(3000)]
    Path("a.jsonl").write_bytes(json_lines(books + logs))
    prepare("a.jsonl", fraction=0.03).ok()
    whole = 600_000 / sum(map(len, books + logs))
    for ids in (tokens(), *np.array_split(tokens("validation"), 2)):
        assert share_of("0123", ids) == pytest.approx(whole, abs=0.08)


@pytest.mark.parametrize(("count", "length"), [(1, 50_000), (1, 51_199), (40, 2000), (999, 99)])
def test_texts_that_differ_in_their_last_line_end_land_on_one_side(count, length):
    texts = [words("abcdefgh ", length, random.Random(n)) for n in range(count)]
    Path("a.jsonl").write_bytes(json_lines(texts + [text + "\r\n" for text in texts]))
    prepare("a.jsonl", fraction=0.1).ok()
    trained, held = (tokens(side).astype(np.uint8).tobytes() for side in ("train", "validation"))
    stretches = [held[start : start + 40] for start in range(0, len(held) - 40, 40)]
    assert len(stretches) > 200
    assert not any(stretch in trained for stretch in stretches)


@pytest.mark.parametrize("tokenizer", ["bytes", "gpt2"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: f"A title\n{text}\nThe end.",
        lambda text: text.replace("\n\n", "\n").replace(". ", ".  "),
        lambda text: text[50_000:],
    ],
)
def test_two_editions_of_a_book_are_held_out_in_the_same_places(edit, tokenizer):
    rng = random.Random(0)
    lines = (
        " ".join(rng.choices(WORDS, k=9)) + rng.choice([". ", "\n", "\n\n"]) for _ in range(5000)
    )
    Path("a.jsonl").write_bytes(json_lines([book := "".join(lines), edit(book)]))
    prepare("a.jsonl", f"--tokenizer={tokenizer}", fraction=0.1).ok()
    decode = load_tokenizer(tokenizer).to_bytes
    trained, held = (b"".join(decode(tokens(side)).split()) for side in ("train", "validation"))
    leaked = [held[start : start + 50] in trained for start in range(0, len(held) - 50, 50)]
    assert (len(leaked) > 500, np.mean(leaked) < 0.03) == (True, True)


@pytest.mark.parametrize("text", ["a" * 30_000, "to be or not to be " * 2000, MANY[0] * 50])
def test_text_that_only_repeats_itself_still_gets_a_validation_file(text):
    Path("a.txt").write_text(text)
    prepare("a.txt", fraction=0.1).ok()
    assert len(tokens("validation")) / len(text) == pytest.approx(0.1, 0.4)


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


@pytest.mark.parametrize("kind", ["jsonl", "text"])
def test_a_killed_job_continues_to_the_same_bytes(kind):
    Path(name := "corpus").write_bytes(json_lines(MANY * 4))
    command = ["prepare", name, "--tokenizer=bytes", f"--format={kind}", "--out"]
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
