"""setup_lambda.sh, on a PATH that has only stand-ins and a few harmless tools."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support.processes import ROOT

TOOLS = ["bash", "sh", "env", "dirname", "grep", "ln", "mkdir", "cp"]
STAND_INS = {
    "dpkg-query": "echo install ok installed",
    "sudo": '"$@"',
    "curl": 'echo curl >> "$HOME/calls"\n'
    """echo 'mkdir -p "$UV_INSTALL_DIR" && cp "$HOME/released-uv" "$UV_INSTALL_DIR/uv"'""",
}
SETUP = ["uv sync --compile-bytecode", "uv run gptlab gpus"]
NEXT_LINE = "uv run torchrun"


def write_command(path, text):
    path.unlink(missing_ok=True)  # it may be a link to a real tool
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def machine():
    for folder in ("home/my name", "usr/local/bin", "usr/bin"):
        Path(folder).mkdir(parents=True)
    for tool in TOOLS:
        Path("usr/bin", tool).symlink_to(shutil.which(tool))
    for name, text in STAND_INS.items():
        write_command(Path("usr/bin", name), text)
    write_command(Path("home/my name/released-uv"), 'echo uv "$@" >> "$HOME/calls"')
    shutil.copy(ROOT / "setup_lambda.sh", ".")


def shell(*lines, path=("usr/local/bin", "usr/bin")):
    """Run lines in one shell. Returns the calls of curl and uv so far, and what was said."""
    home = Path("home/my name").absolute()
    env = {"HOME": str(home), "PATH": ":".join(str(Path(folder).absolute()) for folder in path)}
    command = ["usr/bin/bash", "--norc", "-ec", "\n".join(lines)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return (home / "calls").read_text().splitlines(), result.stderr


def test_the_next_line_finds_uv_in_the_same_shell_and_after_a_second_run():
    calls, said = shell(*2 * ["./setup_lambda.sh", NEXT_LINE])
    assert calls == ["curl", *2 * [*SETUP, NEXT_LINE]]
    assert said == ""


def test_a_uv_that_is_installed_but_not_on_the_path_is_linked():
    Path("home/my name/.local/bin").mkdir(parents=True)
    shutil.copy("home/my name/released-uv", "home/my name/.local/bin/uv")
    Path("usr/local/bin/uv").symlink_to("gone")
    assert shell("./setup_lambda.sh", NEXT_LINE)[0] == [*SETUP, NEXT_LINE]


def test_a_uv_on_the_path_is_left_alone():
    shutil.copy("home/my name/released-uv", "usr/bin/uv")
    assert shell("./setup_lambda.sh")[0] == SETUP
    assert not list(Path("usr/local/bin").iterdir())


def test_no_link_is_made_if_the_installers_folder_is_on_the_path():
    path = ["home/my name/.local/bin", "usr/local/bin", "usr/bin"]
    assert shell("./setup_lambda.sh", NEXT_LINE, path=path)[0] == ["curl", *SETUP, NEXT_LINE]
    assert not list(Path("usr/local/bin").iterdir())


@pytest.mark.parametrize("path", [["usr/bin"], ["usr/local/bin", "usr/bin"]])
def test_where_no_link_can_be_made_the_last_line_gives_the_remedy(path):
    write_command(Path("usr/bin/ln"), "exit 1")
    calls, said = shell("./setup_lambda.sh", path=path)
    assert calls == ["curl", *SETUP]
    remedy = said.splitlines()[-1].partition("Run: ")[2]
    assert shell(remedy, NEXT_LINE, path=path)[0][-1] == NEXT_LINE
