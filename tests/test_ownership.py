"""We delete or replace only what we wrote, and never the only copy."""

import errno
import io
import os
import random
import shutil
import stat
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from support.processes import gptlab
from support.runs import snapshot, train

from gpt import files

RUN = [
    "config.yaml",
    "metrics.jsonl",
    "report.json",
    "report.md",
    "loss.png",
    "probes.png",
    ".lock",
    "parts.png",
    "code/gptlab.json",
    "code/mine.py",
]
RUN += [f"checkpoints/{folder}/model.pt" for folder in ("step-1000", "best", "latest", ".step-1")]
RUN += ["checkpoints/step-00000010/model.safetensors", "checkpoints/.latest", ".report.md.partial"]
PAGE = ["report.md", "loss-by-time.png", "loss-by-tokens.png", "study.json", ".report.md.partial"]
PAGE += ["loss-by-time.svg", "validation-loss.png"]
TRIAL = ["runs/a/seed-1.yaml", "runs/a/seed-1.log", "runs/a/seed-1/report.md", "differences.png"]
BESIDE = [f"../.out.{end}/file" for end in ("partial", "replaced", "spool")]
COMMANDS = {
    "train": (["train", "tiny", "datasets", "--set=train.keep_checkpoints=1", "--run-dir"], RUN),
    "export": (
        ["export", "run", "--overwrite", "--out"],
        ["README.md", "config.json", "model.safetensors", "vocab.json", "loss.png", *BESIDE],
    ),
    "prepare": (
        ["prepare", "tiny.yaml", "--tokenizer=bytes", "--overwrite", "--out"],
        ["train.safetensors", "validation.safetensors", "gptlab-dataset.json", *BESIDE],
    ),
    "report": (["report", "run", "--out"], PAGE),
    "study": (["study", "s.yaml", "datasets", "--out"], [*PAGE, *TRIAL, ".lock", "runs.csv"]),
}


@pytest.fixture
def inputs(started, name):
    """What the command `name` reads: a short run, or a study of short runs."""
    study = "base: tiny\nseeds: [1]\nbaseline: a\narms: {a: {}, b: {}}\nset: {train.tokens: 256}"
    Path("s.yaml").write_text(study)
    if "run" in COMMANDS[name][0]:
        train("run", train__tokens=256).ok()


def plausible(name, rng):
    """What another program, or a user, might have put in a file of this name."""
    if name.endswith(".png"):
        picture = io.BytesIO()
        Figure((1, 1)).savefig(picture)
        return picture.getvalue()
    alike = [b'{"step": 1, "loss": 2.5}\n', b"model:\n  n_layers: 2\n", b"# Notes\n"]
    return rng.choice([*alike, rng.randbytes(99)])


def assert_strays_survive(command, names, rng):
    strays = {}
    for path in (Path(os.path.normpath(f"out/{name}")) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        strays[path] = plausible(path.name, rng)
        path.write_bytes(strays[path])
    result = gptlab(*command, "out")
    assert {path: path.read_bytes() for path in strays} == strays
    return result if result.status == 0 else result.refused()


@pytest.mark.parametrize("name", COMMANDS)
def test_every_stray_byte_survives(name, inputs):
    """Each of our names alone, and then seeded mixes, in a new folder or among our own output."""
    command, names = COMMANDS[name]
    rng = random.Random(name)
    # A run rewrites its own folder only as it goes on, which the tests of resuming cover.
    can_overwrite = "--overwrite" in command
    if can_overwrite:
        gptlab(*command, "ours").ok()
    mixes = [rng.sample([*names, "notes.txt", ".git/HEAD", "a/b"], 3) for _ in range(6)]
    statuses = set()
    for strays in [*([name] for name in names), [".git/HEAD"], *mixes]:
        for path in Path().glob("*out*"):
            shutil.rmtree(path)
        if can_overwrite and rng.random() < 0.5:
            shutil.copytree("ours", "out")
        statuses.add(assert_strays_survive(command, strays, rng).status)
    assert statuses == {0, 2}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_replaces_its_own_output_in_a_folder_that_stays_itself(name, inputs, monkeypatch):
    Path("out").mkdir()
    Path("out").chmod(0o2750)
    before = Path("out").stat()
    words = [Path(w).absolute() if Path(w).exists() else w for w in COMMANDS[name][0]]
    words = [Path("tiny.yaml").absolute() if word == "tiny" else word for word in words]
    Path("out/lost+found").mkdir()  # as at a mount point
    monkeypatch.chdir("out")
    for _ in range(2):
        gptlab(*words, ".").ok()
    after = Path().stat()
    assert (after.st_ino, stat.S_IMODE(after.st_mode)) == (before.st_ino, 0o2750)
    assert len(list(Path().glob("[!.]*"))) > 3
    assert not list(Path("..").rglob("*.gptlab-*"))


def test_a_copy_of_a_runs_config_does_not_make_a_project_a_run():
    train("run", train__tokens=256).ok()
    Path("config.yaml").write_text(Path("run/config.yaml").read_text() + "# my notes\n")
    Path("report.md").write_text("my report")
    for _ in range(2):
        before = snapshot(".")
        gptlab("train", "config.yaml", "datasets", "--run-dir", ".").refused("--run-dir")
        assert snapshot(".") == before
        Path("report.md").unlink(missing_ok=True)


def test_a_picture_that_took_the_place_of_ours_is_kept():
    train("run", train__tokens=256).ok()
    gptlab("report", "run").ok()
    Path("comparison/loss-by-time.png").write_bytes(plausible("mine.png", None))
    gptlab("report", "run").refused("loss-by-time.png")


def test_a_study_does_not_write_over_its_own_file():
    text = '{"base": "tiny", "seeds": [1], "baseline": "a", "arms": {"a": {}}}'
    Path("study.json").write_text(text)
    gptlab("study", "study.json", "datasets", "--out", ".").refused("study.json", "--out")
    assert Path("study.json").read_text() == text


def test_a_trace_does_not_write_over_another_file():
    gptlab("bench", "tiny", "--trace", "tiny.yaml").refused("tiny.yaml", "--trace")


def test_no_file_is_removed_while_it_is_open(monkeypatch):
    """On NFS it would linger under another name, and its folder could not be removed."""
    lock, unlink, held = files.lock, os.unlink, []

    def as_on_nfs(path, **options):
        if any(not file.closed and Path(file.name).name == Path(path).name for file in held):
            raise OSError(errno.EBUSY, "Device or resource busy", path)
        unlink(path, **options)

    monkeypatch.setattr(files, "lock", lambda *a, **k: held.append(lock(*a, **k)) or held[-1])
    monkeypatch.setattr(os, "unlink", as_on_nfs)
    gptlab("prepare", "tiny.yaml", "--tokenizer=bytes", "--out", "out").ok()
    assert held
    assert not list(Path().glob(".*"))


def test_a_note_inside_one_of_our_pages_is_kept():
    train("run", "--stop-after", 5).ok()
    gptlab("report", "run").ok()
    for page in (Path("run/report.md"), Path("comparison/report.md")):
        page.write_text(page.read_text().replace("\n", "\nMy note.\n", 1))
    gptlab("report", "run").refused("report.md", "edited")
    train("run").refused("report.md", "edited")
