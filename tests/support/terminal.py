"""An interactive bash on a pseudo-terminal, as sshd gives one, and the end of its connection."""

import os
import select
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from support.processes import ROOT, wait_until


class Terminal:
    def __init__(self):
        Path("ddp_train.py").write_text((ROOT / "ddp_train.py").read_text())
        self.name, self.screen = uuid.uuid4().hex, ""
        env = os.environ | {"TERM": "xterm", "HISTFILE": "", "TERMINAL": self.name}
        env["VIRTUAL_ENV"] = sys.prefix  # outside a project, that is where `uv run` runs things
        env.pop("PYTHONUNBUFFERED", None)
        self.master, slave = os.openpty()
        # Whatever pytest was started with, a login starts with no signal ignored.
        login = ["setsid", "--ctty", "env", "--default-signal", "bash", "--norc", "-i"]
        self.shell = subprocess.Popen(login, stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def read(self):
        while self.master is not None and select.select([self.master], [], [], 0)[0]:
            self.screen += os.read(self.master, 65536).decode(errors="replace")
        return self.screen

    def wait_until(self, condition):
        """Reads meanwhile, because a terminal that nobody reads blocks its writers."""
        wait_until(lambda: self.read() is not None and condition(), self.read)

    def hang_up(self):
        """bash gets HUP and sends it to its jobs, and their writes fail with EIO from now on."""
        os.close(self.master)
        self.master = None
        self.shell.wait()

    def processes(self):
        """The id and the command of all that was started here and still lives, orphans too."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self.name.encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        found.pop(self.shell.pid, None)
        return found

    def wait_for_all(self):
        self.wait_until(lambda: not self.processes())

    def close(self):
        if self.master is not None:
            self.hang_up()
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
