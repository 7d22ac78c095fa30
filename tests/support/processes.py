"""Run gptlab in this process, in real processes of its own, or under torchrun.

Importing torch takes seconds, so most processes are forked from a server that has done it once.
"""

import io
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from gpt.cli import main
from gpt.records import charts

ROOT = Path(__file__).parents[2]
TIMEOUT = 240

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch._dynamo", "gpt.training.run", "gpt.records.charts", "pytest"])
_started = []


@dataclass
class Result:
    status: int
    out: str
    err: str

    def ok(self, status=0):
        assert self.status == status, self.out + self.err
        return self

    def refused(self, *words):
        """Exit status 2, and one message that has all of `words`."""
        assert self.status == 2, self.out + self.err
        assert "Traceback" not in self.err
        assert self.err.count("Error:") == 1, self.err
        for word in words:
            assert word in self.err.partition("Error:")[2], self.err
        return self


def gptlab(*args):
    out, err, status = io.StringIO(), io.StringIO(), 0
    argv = ["gptlab", *map(str, args)]
    with redirect_stdout(out), redirect_stderr(err), mock.patch.object(sys, "argv", argv):
        try:
            main()
        except SystemExit as leaving:
            status = leaving.code or 0
    return Result(status, out.getvalue(), err.getvalue())


def draw_nothing(*_):
    return {}


def _child(args, cwd, env, logs, before, draw_run):
    charts.draw_run = draw_run
    os.chdir(cwd)
    os.environ.update(env)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_APPEND), descriptor)
    if before:
        before()
    sys.argv = ["gptlab", *args]
    main()


class Process:
    def __init__(self):
        self.temporary = tempfile.TemporaryDirectory()
        self.logs = Path(self.temporary.name)
        for name in ("out", "err"):
            (self.logs / name).touch()
        _started.append(self)

    def signal(self, number):
        os.kill(self.pid, number)

    def wait(self):
        wait_until(lambda: self.status is not None, lambda: (self.logs / "err").read_text())
        return Result(self.status, *((self.logs / name).read_text() for name in ("out", "err")))


class Forked(Process):
    """`before` is a module-level function that the child calls first, to plant a fault."""

    def __init__(self, *args, env=None, before=None):
        super().__init__()
        setup = (list(map(str, args)), Path.cwd(), env or {}, self.logs, before, charts.draw_run)
        self.process = _forks.Process(target=_child, args=setup)
        self.process.start()
        self.pid = self.process.pid

    @property
    def status(self):
        return self.process.exitcode

    def kill(self):
        self.process.kill()


class Command(Process):
    def __init__(self, *argv, env=None, cwd=None):
        super().__init__()
        with (self.logs / "out").open("a") as out, (self.logs / "err").open("a") as err:
            self.process = subprocess.Popen(
                list(map(str, argv)),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=cwd,
                env=os.environ | (env or {}),
            )
        self.pid = self.process.pid

    @property
    def status(self):
        return self.process.poll()

    def kill(self):
        self.process.terminate()  # torchrun takes its workers with it


def torchrun(*args, launcher=("--standalone", "--nproc_per_node=2"), **options):
    return Command(sys.executable, "-m", "torch.distributed.run", *launcher, *args, **options)


def start_ranks(count, *args, env=None, before=None):
    """The processes that torchrun would start, without its own start-up time."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    own = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    return [Forked(*args, env=shared | ids | (env or {}), before=before) for ids in own]


def run_ranks(count, *args, status=0, **options):
    """Rank 0's result, once every rank has left with `status`."""
    return [rank.wait().ok(status) for rank in start_ranks(count, *args, **options)][0]  # noqa: RUF015


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, describe=lambda: ""):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"timed out\n{describe()}"
        time.sleep(0.005)


def kill_leftovers():
    while _started:
        if (process := _started.pop()).status is None:
            with suppress(ProcessLookupError):
                process.kill()
                process.signal(signal.SIGCONT)
        process.temporary.cleanup()
