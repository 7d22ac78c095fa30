"""A full disk, a bad file name or a damaged record gets one clear line, and no traceback."""

import os
import resource
import shutil
import sys
from pathlib import Path

import pytest
from support.processes import Forked, gptlab, wait_until
from support.runs import train, train_args


def fill_the_disk():
    """Nothing can be written to a file any more, so messages go through a pipe."""
    reader, writer = os.pipe()
    if not os.fork():
        os.close(writer)
        while text := os.read(reader, 4096):
            os.write(2, text)
        Path("said").touch()
        os._exit(0)
    sys.stderr = os.fdopen(os.dup2(writer, 2), "w")
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


@pytest.mark.parametrize(
    "command",
    [
        train_args("new"),
        train_args("run"),
        ["export", "run", "--out", "out", "--allow-unfinished"],
        ["report", "run"],
        ["prepare", "tiny.yaml", "--tokenizer=bytes", "--out", "out"],
    ],
)
def test_a_disk_that_is_already_full_is_named(command):
    train("run", "--stop-after", 3).ok()
    process = Forked(*command, before=fill_the_disk)
    wait_until(Path("said").exists)
    process.wait().refused("disk")


def test_a_folder_whose_name_is_not_utf_8_is_refused():
    name = os.fsdecode(b"caf\xe9")
    train(name).refused("not UTF-8")
    train("run", "--stop-after", 1).ok()
    shutil.move("run", name)
    for command in (["report", name], ["sample", name], ["export", name, "--out", "out"]):
        gptlab(*command).refused("not UTF-8")


@pytest.mark.parametrize("name", ["report.json", "checkpoints/latest/checkpoint.json"])
@pytest.mark.parametrize("opening", ["[", '{"config":'])
def test_json_that_is_nested_absurdly_counts_as_damaged(name, opening):
    train("run", "--stop-after", 11).ok()
    Path("run", name).write_text(opening * 200_000)
    gptlab("export", "run", "--out", "out").refused("damaged")
    if name == "report.json":
        gptlab("report", "run").refused("damaged")
        train("run").refused("damaged")
    else:
        assert "nested too deeply" in train("run").ok().err
