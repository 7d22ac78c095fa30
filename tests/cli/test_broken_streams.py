"""Standard streams that are closed, full or not UTF-8."""

import sys
from pathlib import Path

import pytest
from support.processes import Command
from support.runs import report, train, train_args


def in_shell(words, redirection="", **env):
    line = f'"$@" {redirection}'
    return Command("sh", "-c", line, "sh", sys.executable, "-m", "gpt", *words, env=env).wait()


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
@pytest.mark.parametrize("words", [["configs"], ["--help"]])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_result_that_cannot_be_printed_is_an_error(words, redirection, unbuffered):
    in_shell(words, redirection, PYTHONUNBUFFERED=unbuffered).refused("standard output")


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
def test_a_run_needs_no_stream(redirection):
    in_shell(train_args("run", train__tokens=256), redirection, PYTHONUNBUFFERED="").ok()
    assert report("run")["status"] == "completed"


def test_a_sample_is_escaped_where_the_terminal_lacks_a_character():
    train("run", "--stop-after", 1).ok()
    words = ["sample", "run", "--prompt", "é世"]
    in_shell(words, ">said", PYTHONIOENCODING="latin-1").ok()
    assert Path("said").read_bytes().startswith(b"\xe9\\u4e16")
