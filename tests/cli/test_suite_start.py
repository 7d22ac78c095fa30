"""The tests meet the same signals and the same standard input however the suite was started."""

import os
import signal
import sys

import pytest
from support.processes import ROOT, Command


@pytest.mark.parametrize("name", ["INT", "HUP", "QUIT", "TERM"])
def test_a_child_gets_default_signals(name):
    child = Command("sh", "-c", f"ulimit -c 0; kill -{name} $$")
    assert child.wait().status == -signal.Signals[f"SIG{name}"]


def test_this_process_gets_interrupts_and_an_empty_standard_input():
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert os.read(0, 1) == b""


@pytest.mark.slow
def test_they_do_when_a_script_starts_the_suite_with_signals_ignored():
    script = "trap '' INT HUP QUIT TERM; echo text | \"$@\""
    suite = [sys.executable, "-m", "pytest", "-n", "0", "-s", "-k", "gets", __file__]
    assert "5 passed" in Command("sh", "-c", script, "sh", *suite, cwd=ROOT).wait().ok().out
