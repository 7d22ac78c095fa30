"""The examples in the README and the docs work as written."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.processes import ROOT, gptlab
from support.runs import report, strict_json, train

BLOCK = re.compile(r"(?:as `([\w.-]+)`[^`]*)?```(\w+)\n(.*?)```", re.DOTALL)


def blocks(page):
    """For each code block: its file name if the page gives one, its language and its text."""
    return BLOCK.findall((ROOT / page).read_text())


def first_block(page, word):
    return next(text for _, _, text in blocks(page) if word in text)


@pytest.fixture
def installed(tmp_path):
    """The bin folder of an environment with gptlab's wheel, which borrows our other packages."""
    uv, home = shutil.which("uv"), tmp_path / "environment"
    subprocess.run([uv, "build", "-q", "--wheel", "-o", tmp_path / "dist", ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    install = [uv, "pip", "install", "-q", "--no-deps", "--python", home / "bin/python"]
    subprocess.run([*install, *tmp_path.glob("dist/*.whl")], check=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return home / "bin"


@pytest.mark.slow
def test_try_your_own_idea_from_an_installed_wheel(installed, monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    monkeypatch.setenv("PATH", str(installed), prepend=":")
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(command):
        return subprocess.run(["bash", "-ec", command], capture_output=True, text=True)

    assert str(installed.parent) in run("python -c 'import gpt; print(gpt.__file__)'").stdout
    commands = []
    for name, language, text in blocks("docs/your-own-idea.md"):
        if language == "sh":
            commands.append(text)
            assert (result := run(text)).returncode == 0, result.stderr
        else:
            Path(name).write_text(text)
    assert result.stdout.startswith("def ")
    assert report("runs/lp")["test_loss"] < 3.5
    assert report("runs/lp")["code"]["commit"] is None
    arms = strict_json(Path("studies/lp-study/study.json").read_text())["arms"]
    assert all(arms[name]["verdict"] and arms[name]["difference"] for name in ("l1", "l4"))

    Path("my_parts.py").write_text(Path("my_parts.py").read_text().replace("x / size", "-x / size"))
    for command in commands[:2]:
        assert (result := run(command)).returncode == 2
        assert "my_parts.py" in result.stderr


@pytest.mark.slow
def test_the_python_pages_example_runs():
    namespace = {}
    exec(first_block("docs/python.md", "gpt.train"), namespace)
    assert namespace["report"].status == "completed"
    assert namespace["logits"].shape == (1, 9, 257)


def test_the_readmes_study_has_the_arms_and_runs_of_its_table():
    Path("my-study.yaml").write_text(first_block("README.md", "arms:"))
    rows = [line.split() for line in first_block("README.md", "Verdict").splitlines()[1:]]
    plan = gptlab("study", "my-study.yaml", "datasets", "--dry-run").ok().out
    assert ", ".join(row[0] for row in rows) in plan
    assert f"{sum(int(row[1]) for row in rows)} to do" in plan


@pytest.mark.parametrize(("key", "name"), [("model.block", "parallel"), ("train.loss", "z_loss")])
def test_the_parts_pages_examples_train(key, name):
    Path("example.py").write_text(first_block("docs/parts.md", f'"{name}")'))
    with Path("tiny.yaml").open("a") as config:
        config.write("\nimports: [example.py]\n")
    train("run", "--set", f"{key}={name}").ok()
    assert report("run")["status"] == "completed"
