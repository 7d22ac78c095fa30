"""A dropped SSH connection, and the ways to stop that remain, on a real terminal."""

import os
import re
import signal
from pathlib import Path

import pytest
from support.processes import ROOT
from support.runs import report, saved_steps, strict_json
from support.terminal import Terminal

pytestmark = pytest.mark.slow

STEPS, ENDLESS = 150, 10_000
RUN, STUDY_RUN = "runs/tiny", "out/runs/a/seed-1"
TORCHRUN = "uv run torchrun --standalone --nproc_per_node=2 ddp_train.py tiny.yaml datasets"


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    terminal.close()


def documented(page):
    """The commands that start, watch and stop the 8-GPU job."""
    block = (ROOT / page).read_text().partition("./setup_lambda.sh\n")[2].partition("```")[0]
    start, watch = re.match(r"((?:.*\\\n)*.*)\n(.*)", block).groups()
    return start, watch, re.search("`(kill .*?)`", watch)[1]


def readme_command():
    start, watch, _ = documented("README.md")
    start = start.replace("--nproc_per_node=8", "--standalone --nproc_per_node=2")
    return re.sub(r"8xa100\S+", "tiny.yaml", start) + "\n" + watch


def study(ranks, seeds="[1]"):
    Path("s.yaml").write_text(f"base: tiny\nseeds: {seeds}\nbaseline: a\narms: {{a: {{}}}}")
    return f"uv run gptlab study s.yaml datasets --out out --nproc-per-node {ranks}"


def with_status(command):
    """A shell that lives to note the exit status. Its handler is not inherited, as SIG_IGN is."""
    return f"(trap : HUP; {command}; echo $? > status)"


def steps_done(run):
    path = Path(run, "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def start(terminal, command, run, steps):
    config = Path("tiny.yaml")
    text = config.read_text().replace("tokens: 2560", f"tokens: {128 * steps}")
    config.write_text(text.replace("tokenizer: bytes", "tokenizer: bytes\n  max_epochs: 9"))
    terminal.type(command + "\n")
    if run:
        terminal.wait_until(lambda: steps_done(run) >= 3)


def hang_up_during(terminal, run):
    terminal.hang_up()
    assert steps_done(run) < STEPS
    terminal.wait_for_all()


def kill(terminal, words, number):
    """Signal the program that uv has started."""
    (pid,) = (p for p, line in terminal.processes().items() if f"/bin/{words}" in line)
    os.kill(pid, number)


def assert_completed(run):
    facts = report(run)
    assert (facts["status"], facts["steps"], facts["resumed"]) == ("completed", STEPS, False)


def assert_saved_and_stopped(terminal, run):
    terminal.wait_for_all()
    assert report(run)["status"] == "stopped"
    assert saved_steps(run)[-1] == report(run)["steps"] == steps_done(run)


def test_the_docs_give_the_readmes_commands():
    assert documented("docs/training.md") == documented("README.md")


def test_the_readmes_command_finishes_after_a_hang_up(terminal):
    start(terminal, readme_command(), RUN, STEPS)
    terminal.wait_until(lambda: "Training" in terminal.screen)
    hang_up_during(terminal, RUN)
    assert_completed(RUN)
    assert report(RUN)["ranks"] == 2
    log = Path("train.log").read_text()
    assert f"{RUN}/report.md" in log
    assert "Traceback" not in log


def test_the_readmes_run_outlasts_ctrl_c_and_is_stopped_as_the_readme_says(terminal):
    start(terminal, readme_command(), RUN, ENDLESS)
    terminal.type("\x03")
    later = steps_done(RUN) + 100
    terminal.wait_until(lambda: steps_done(RUN) > later)
    _, watch, stop = documented("README.md")
    terminal.type(f"{stop}\n{watch}\n")  # and the watching must end with the run
    assert_saved_and_stopped(terminal, RUN)
    assert "To continue" in Path("train.log").read_text()


@pytest.mark.parametrize("pipe", ["", " 2>&1 | cat"])
def test_a_lone_process_finishes_and_prints_to_nobody_without_failing(terminal, pipe):
    command = f"uv run ddp_train.py tiny.yaml datasets{pipe}"
    if pipe:  # cat dies of the hang-up, and only gptlab's status counts
        command += "; (exit ${PIPESTATUS[0]})"
    start(terminal, with_status(command), RUN, STEPS)
    hang_up_during(terminal, RUN)
    assert_completed(RUN)
    assert Path("status").read_text() == "0\n"


def test_torchrun_in_the_foreground_saves_at_a_hang_up(terminal):
    start(terminal, TORCHRUN, RUN, ENDLESS)
    terminal.hang_up()
    assert_saved_and_stopped(terminal, RUN)


def test_torchrun_under_nohup_finishes_if_told_to_leave_hup_alone(terminal):
    command = TORCHRUN.replace("torchrun", "torchrun --signals-to-handle=SIGTERM,SIGINT")
    start(terminal, f"nohup {command} &", RUN, STEPS)
    hang_up_during(terminal, RUN)
    assert_completed(RUN)


def test_ranks_stop_when_torchrun_is_killed(terminal):
    start(terminal, TORCHRUN, RUN, ENDLESS)
    kill(terminal, "torchrun", signal.SIGKILL)
    assert_saved_and_stopped(terminal, RUN)


@pytest.mark.parametrize(("ranks", "nohup"), [(1, ""), (2, ""), (2, "nohup")])
def test_a_study_finishes_after_a_hang_up(terminal, ranks, nohup):
    seeds = [1, 2] if ranks == 1 else [1]  # the second starts without a terminal
    start(terminal, with_status(f"{nohup} {study(ranks, seeds)}"), STUDY_RUN, STEPS)
    hang_up_during(terminal, STUDY_RUN)
    assert_completed(STUDY_RUN)
    runs = strict_json(Path("out/study.json").read_text())["arms"]["a"]["runs"]
    assert [run["status"] for run in runs] == ["completed"] * len(seeds)
    assert Path("status").read_text() == "0\n"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM", "SIGKILL"])
def test_a_study_that_is_stopped_or_killed_leaves_a_checkpoint_and_no_process(terminal, ranks, how):
    start(terminal, study(ranks), STUDY_RUN, ENDLESS)
    if how == "Ctrl-C":
        terminal.type("\x03")
    else:
        kill(terminal, "gptlab study", signal.Signals[how])
    assert_saved_and_stopped(terminal, STUDY_RUN)
    assert ("same command again" in terminal.read()) == (how != "SIGKILL")


def test_a_run_that_is_still_starting_does_not_outlive_its_study(terminal):
    start(terminal, study(1), None, ENDLESS)
    terminal.wait_until(lambda: any("-m gpt" in line for line in terminal.processes().values()))
    kill(terminal, "gptlab study", signal.SIGKILL)
    assert_saved_and_stopped(terminal, STUDY_RUN)
