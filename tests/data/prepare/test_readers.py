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
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from support.texts import TEXTS, documents, json_lines, parquet, prepare

from gpt.data.prepare.readers import file as reader


def table(header=("id", "text"), **dialect):
    writer = csv.writer(file := io.StringIO(), **dialect)
    writer.writerows([header, *enumerate(TEXTS)])
    return file.getvalue().encode()


def windows(content):
    return b"\xef\xbb\xbf" + content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, codec=""):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{codec}") as archive:
        for name, content in files.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def long_window(content):
    """As `zstd --long=31` writes a stream, in two frames."""
    options = {reader.zstd.CompressionParameter.window_log: 31}
    packers = [reader.zstd.ZstdCompressor(None, options) for _ in range(2)]
    return b"".join(
        z.compress(part) + z.flush() for z, part in zip(packers, (content[:9], content[9:]))
    )


def write_files(folder, files):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


RECORDS = [{"id": [1], "text": text} for text in TEXTS]
FILES = {f"notes/{number}.txt": text.encode() for number, text in enumerate(TEXTS)}
CLONE = {
    "README.md": b"# A dataset",
    ".gitattributes": b"*.jsonl filter=lfs",
    "data/train.jsonl": json_lines(TEXTS),
    "data/test.jsonl": json_lines(["held out"]),
}
STUB = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
ESCAPING = {"escapechar": "\\", "doublequote": False, "lineterminator": "\n"}
SAVED = {
    "list.json": json.dumps(RECORDS).encode(),
    "pretty.json": windows(json.dumps(RECORDS, indent=2).encode()),
    "jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "binary.parquet": parquet([text.encode() for text in TEXTS]),
    "a.jsonl.zstd": long_window(json_lines(TEXTS)),
    "notes.zip": zipped(FILES | {"__MACOSX/a.txt": b"\0", "b.png": b"\0"}),
    "notes.tgz": tarred(FILES | {"notes/._0.txt": b"\0"}, "gz"),
    "clone.tar": tarred({f"./set/{name}": content for name, content in CLONE.items()}),
    "nested.tar.xz": tarred(
        {"a.parquet": parquet(TEXTS[:2]), "b.txt.gz": gzip.compress(TEXTS[2].encode())}, "xz"
    ),
    "joined.tar": tarred({"0.txt": TEXTS[0].encode()})
    + tarred({})
    + tarred(dict(list(FILES.items())[1:])),
    "same-names.tgz": b"".join(tarred({"a.txt": text.encode()}, "gz") for text in TEXTS),
    "tar.xz": tarred(FILES, "xz"),
    "tar.jsonl.gz": tarred({"a.jsonl": json_lines(TEXTS)}, "gz"),
    "notes.tbz2": tarred(FILES, "bz2"),
    "backup": tarred(FILES),
    "escaped.tsv": table(delimiter="\t", **ESCAPING),
    "escaped-and-quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL, **ESCAPING),
    "escaped-and-unquoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_NONE, **ESCAPING),
    "escaped.csv": table(**ESCAPING),
    "joined.csv": table() + windows(b"id,text\n"),
    "padded.csv": b"My notes,\n" + table(),
    "prose.csv": b"Notes, 2026, final\n" + table(),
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


@pytest.mark.parametrize(
    "sources", [["notes"], ["notes/**/*"], ["notes/0.txt", "notes/photo.jpg", "notes"]]
)
def test_folders_and_globs_give_a_document_per_file(sources):
    Path("notes/deeper").mkdir(parents=True)
    for name, text in zip(["0.txt", "1.txt", "deeper/2.txt"], TEXTS):
        Path("notes", name).write_bytes(windows(text.encode()))
    Path("notes/.DS_Store").write_bytes(b"\0")
    Path("notes/photo.jpg").write_bytes(b"\xff\xd8")
    result = prepare(*sources).ok()
    assert documents() == TEXTS
    assert "photo.jpg" in result.err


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
        (
            "a.csv",
            b"type,content\nphoto,A sunset\ntext,First post\nlink,A page",
            ["'type', 'content'"],
        ),
        ("a.csv", b"type, content\n\ntext, First post\n\nlink, A page", ["'type', 'content'"]),
        ("a.csv", b',type,content\n0,text,"Hello, all"\n1,link,A page', ["'type', 'content'"]),
        ("a.csv", b"id,text,label\n1,first\nsecond,pos", ["line 2", "2 fields"]),
        ("a.csv", b"id,text\n1,a\ntext,id\nb,2", ["line 3", "another order"]),
        ("a.csv", b"type\nphoto\ntext\nlink", ["no column 'text'", "'type'"]),
        ("a.tsv", b'text\n"Wait\nBus\nIt is 27"\nHome', ["line 2", "--quoting"]),
        ("a.tsv", b'id\ttext\n1\t"Stop," she said.\n2', ["--quoting none"]),
        ("wiki_00", json_lines(TEXTS), ["--format jsonl"]),
        ("a.txt", json.dumps(RECORDS, indent=2).encode(), ["--format jsonl"]),
        ("a.txt", table(delimiter="\t"), ["--format tsv"]),
        ("a.txt", b"One.\n<|endoftext|>\nTwo.", ["--separator '<|endoftext|>'", "--separator ''"]),
        ("a.txt", b"One.<|endoftext|>Two.", ["--separator"]),
        ("a.parquet", STUB, ["git lfs pull"]),
        ("a.txt.gz", STUB, ["git lfs pull"]),
        ("a.json", b'["id1", "a"]\n["id2", "b"]', ["line 2", "more follows"]),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', ["broken JSON"]),
        ("a.json", b"[" * 200_000, ["too deep"]),
        ("a.jsonl.zst", long_window(json_lines(TEXTS))[:-9], ["Cannot read"]),
        ("a.tar", tarred(FILES)[:1024], ["cut short"]),
        ("a.zip", zipped(FILES)[:-30], ["Cannot read"]),
        ("a.zip", zipped({"b.zip": zipped(FILES)}), ["another archive"]),
        ("a.tar", tarred({"b.xz": tarred(FILES, "xz")}), ["another archive"]),
        ("a.tar", tarred(FILES).replace(b"notes/1", b"nodes/1"), ["Cannot read"]),
        ("a.tar", tarred(FILES) + tarred(FILES)[:1024], ["cut short"]),
        ("a.tsv", b'id\ttext\n1\t"In \\"C:\\new\\""\n', ["--escapes backslash", "--escapes none"]),
        ("a.tsv", b"id\ttext\n1\tOne.\\n\\nTwo.\n", ["--escapes backslash"]),
        ("train.bin", b"\1\0\2\0", ["gptlab convert"]),
        ("train.tok", b"\1\0\2\0", ["gptlab convert"]),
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


@pytest.mark.parametrize(
    "texts",
    [['"Wait', "Bus", 'It is 27"', "Home"], ['"Stop," she said.', '"Go."'], ['A 5" disk', '"Yes"']],
)
def test_a_tsvs_quotes_are_text_where_no_writer_of_csv_would_leave_them_so(texts):
    Path("a.tsv").write_text("id\ttext\n" + "".join(f"{n}\t{t}\n" for n, t in enumerate(texts)))
    prepare("a.tsv").ok()
    assert documents() == texts


def test_a_stray_quote_past_the_sample_is_refused_and_either_option_reads_it(monkeypatch):
    monkeypatch.setattr("gpt.data.prepare.readers.delimited.SAMPLE_CHARACTERS", 1)
    Path("a.tsv").write_text('id\ttext\n0\tFine\n1\t"Wait\n2\tIt is 27"\n')
    prepare("a.tsv").refused("line 3", "--quoting")
    for quoting, count in (("none", 3), ("csv", 2)):
        prepare("a.tsv", "--quoting", quoting, "--overwrite").ok()
        assert len(documents()) == count


@pytest.mark.parametrize("seed", range(8))
def test_where_a_chunk_ends_changes_no_document(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(reader, "CHUNK_CHARACTERS", rng.randint(1, 20))
    texts = ["x" + "".join(rng.choices('ab \n"\\é🙂,]', k=rng.randint(0, 60))) for _ in range(20)]
    records = [{"n": [True, None, -1.5e9], "text": text} for text in texts]
    Path("a.json").write_text(json.dumps(records, indent=rng.choice([None, 1])))
    Path("a.txt").write_text("<|endoftext|>".join(texts))
    for options in (["a.json"], ["a.txt", "--separator=<|endoftext|>"]):
        prepare(*options, "--overwrite").ok()
        assert [text.strip() for text in documents()] == [text.strip() for text in texts]


def test_a_separator_is_a_line_of_its_own_or_else_stays_text():
    Path("a.txt").write_bytes(windows(b"One\n---\n|---|\n--- \n---\nTwo<|endoftext|>\n"))
    prepare("a.txt", "--separator=---").ok()
    assert documents() == ["One\n", "|---|\n", "Two<|endoftext|>\n"]
    prepare("a.txt", "--separator=", "--overwrite").ok()
    assert len(documents()) == 1


def test_a_pipe_needs_its_format_named():
    def piped(content, *options):
        command = ["-m", "gpt", "prepare", "-", "--tokenizer=bytes", "--validation-fraction=0"]
        command += ["--out=out", "--overwrite", *options]
        return subprocess.run([sys.executable, *command], input=content, capture_output=True)

    assert b"--format jsonl" in piped(json_lines(TEXTS)).stderr
    for content, kind in ((json_lines(TEXTS), "jsonl"), (parquet(TEXTS), "parquet")):
        assert (piped(content, "--format", kind).returncode, documents()) == (0, TEXTS)


@pytest.mark.parametrize("source", ["mixed", "mixed.zip"])
def test_mixed_encodings_are_never_garbled_and_can_be_skipped(source):
    files = {"a.txt": "café".encode(), "b.txt": b"fine " * 500_000 + "thé".encode("cp1252")}
    write_files("mixed", files)
    Path("mixed.zip").write_bytes(zipped(files))
    prepare(source).refused("b.txt", "iconv", "--skip-unreadable")
    prepare(source, "--encoding=cp1252").refused("a.txt is UTF-8")
    assert "b.txt, line 1" in prepare(source, "--skip-unreadable").ok().err
    assert documents() == ["café"]
    assert json.loads(Path("out/gptlab-dataset.json").read_text())["skipped"] == ["b.txt"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.arrow"])
def test_several_text_columns_are_joined_in_the_order_given(name):
    rows = [{"body": "One", "id": 1, "Title": "First"}, {"body": "Two", "id": 2, "Title": None}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("a.csv").write_text("body,id,Title\nOne,1,First\nTwo,2,\n")
    pyarrow.parquet.write_table(both := pyarrow.Table.from_pylist(rows), "a.parquet")
    with pyarrow.ipc.new_file("a.arrow", both.schema) as file:
        file.write(both)
    prepare(name, "--text-column=title", "--text-column=body").ok()
    assert documents() == ["First\n\nOne", "Two"]
    prepare(name, "--text-column=body", "--text-column=gone", out="no").refused("'gone'")


@pytest.mark.parametrize("option", ["--split", "--subset", "--separator", "--encoding"])
def test_an_option_of_one_value_is_refused_with_two(option):
    prepare("tiny.yaml", option, "ascii", option, "utf-8").refused(option, "'ascii' and 'utf-8'")


@pytest.mark.parametrize("source", ["notes", "notes.tar"])
def test_a_separator_has_to_match_in_some_file(source):
    files = {"a.txt": b"One --- 1\n", "b.txt": b"Two\n===\nThree\n", "c.txt": b"Four\n+++"}
    write_files("notes", files)
    Path("notes.tar").write_bytes(tarred(files))
    prepare(source, "--separator=---").refused("--separator '---'")
    assert not Path("out").exists()
    for separator, count in (("===", 4), ("+++", 3)):
        prepare(source, "--separator", separator, "--overwrite").ok()
        assert len(documents()) == count


def test_a_separator_has_to_match_in_a_pipe():
    for separator, status in (("===", 2), ("---", 0)):
        reading, writing = os.pipe()
        os.write(writing, b"One\n---\nTwo\n")
        os.close(writing)
        prepare(f"/dev/fd/{reading}", "--separator", separator).ok(status)
        os.close(reading)
    assert documents() == ["One\n", "Two\n"]


def test_an_updated_archive_gives_the_last_version_of_a_file():
    write_files(".", {"a.txt": b"old", "b.txt": b"kept"})
    subprocess.run(["tar", "cf", "a.tar", "a.txt", "b.txt"], check=True)
    Path("a.zip").write_bytes(zipped({"a.txt": b"old", "b.txt": b"kept"}))
    Path("a.txt").write_text("new")
    subprocess.run(["tar", "rf", "a.tar", "./a.txt"], check=True)
    with zipfile.ZipFile("a.zip", "a") as archive, pytest.warns(match="Duplicate"):
        archive.write("a.txt")
    for name in ("a.tar", "a.zip"):
        prepare(name, "--overwrite").ok()
        assert sorted(documents()) == ["kept", "new"]


@pytest.mark.parametrize(
    ("field", "options", "text"),
    [
        (r'"Stop," he said.\nA\\B\tC \d', ["--escapes=backslash"], '"Stop," he said.\nA\\B\tC \\d'),
        (r"One.\n\nTwo.", ["--escapes=none"], r"One.\n\nTwo."),
        (r"C:\new\table and \alpha", [], r"C:\new\table and \alpha"),
        (r'"print(""a\""b"") in C:\"', [], 'print("a\\"b") in C:\\'),
        (r'print("a\"b")', [], r'print("a\"b")'),
    ],
)
def test_backslashes_are_escapes_only_where_the_table_or_the_user_says_so(field, options, text):
    Path("a.tsv").write_text(f"id\ttext\n1\t{field}")
    prepare("a.tsv", *options).ok()
    assert documents() == [text]


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz"])
def test_a_compressed_file_needs_no_suffix(codec):
    Path("backup").write_bytes(tarred(FILES, codec))
    prepare("backup").ok()
    assert documents() == TEXTS


def test_compressed_text_needs_no_suffix_and_text_is_not_taken_for_compressed():
    write_files("notes", {"a": long_window(b"Packed text."), "b": b"BZh9 starts a bzip2 file."})
    prepare("notes").ok()
    assert documents() == ["Packed text.", "BZh9 starts a bzip2 file."]


@pytest.mark.parametrize("source", ["notes/a.txt", "notes", "notes.tar"])
@pytest.mark.parametrize(
    "option",
    ["--text-column=body", "--quoting=none", "--escapes=none", "--subset=en", "--revision=main"],
)
def test_an_option_that_applies_to_no_source_is_refused(source, option):
    write_files("notes", {"a.txt": b"Plain text."})
    Path("notes.tar").write_bytes(tarred({"a.txt": b"Plain text."}))
    prepare(source, option).refused(option.partition("=")[0], "applies to none")
    assert not Path("out").exists()


@pytest.mark.parametrize("source", ["mixed", "mixed.tar"])
def test_an_option_needs_to_apply_to_only_one_source(source):
    files = {"a.txt": b"Plain text.", "b.csv": b"id,body\n1,A row."}
    write_files("mixed", files)
    Path("mixed.tar").write_bytes(tarred(files))
    prepare(source, "--text-column=body", "--quoting=csv").ok()
    assert documents() == ["Plain text.", "A row."]
