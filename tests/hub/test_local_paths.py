"""No path of this machine stands in an export, an upload or a report."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import Forked, gptlab
from support.runs import train
from support.studies import arms, study, write

import gpt
from gpt.records.local_paths import is_path, replace_paths

PARTS = """\
from pathlib import Path

import numpy as np
import torch
from torch import nn

import gpt


@gpt.register("norm", "gains")
class Gains(nn.RMSNorm):
    def __init__(self, width, eps, start: Path = Path("HOME/start.npy"), more: list = []):
        super().__init__(width, eps)
        if Path(start).exists():
            self.weight.data.copy_(torch.from_numpy(np.load(start)))


@gpt.register("norm", "needy")
class Needy(nn.RMSNorm):
    def __init__(self, width, eps, table: str = "HOME/start.npy"):
        super().__init__(width, eps)
        self.table = torch.from_numpy(np.load(table))

    def forward(self, x):
        return super().forward(x) * self.table


@gpt.register("optimizer", "noting")
class Noting(torch.optim.SGD):
    def __init__(self, params, lr, log: str = "HOME/log.txt", notes: str = ""):
        super().__init__(params, lr)
        self.log = log
        self.param_groups[0]["notes"] = notes
"""
OPTIONS = """\
  optimizer: {name: noting, notes: confidential/notes.txt}
model.norm_type: {name: gains, more: [{HOME/a: [HOME/b]}, ~/confidential/c, pre/post]}
"""


@pytest.fixture
def home(workspace):
    """tiny.yaml imports parts whose defaults lie in this folder."""
    folder = workspace / "confidential"
    folder.mkdir()
    np.save(folder / "start.npy", np.linspace(0.5, 1.5, 32, dtype=np.float32))
    Path("mine.py").write_text(PARTS.replace("HOME", str(folder)))
    Path("tiny.yaml").write_text("imports: [mine.py]\n" + Path("tiny.yaml").read_text())
    return folder


def set_options(home):
    with Path("tiny.yaml").open("a") as config:
        config.write(OPTIONS.replace("HOME", str(home)))


def assert_no_path(files, home):
    for name, content in files.items():
        for secret in (home.name, home.parent.name):
            assert secret.encode() not in content, name


@pytest.mark.parametrize(
    "text",
    ["/a", "~/a", "../a", "./a", "$HOME/a", "C:\\a", "file:///a", "k=/a", "a/b.npy", "ab/c/d"],
)
def test_the_ways_to_write_a_path(text):
    assert replace_paths({"k": [(text, 1)]}, lambda _: "x") == {"k": [["x", 1]]}


@pytest.mark.parametrize(
    "text", ["1/3", "1/sqrt(d)", "pre/post", "/", "a / b", r"\.bias$", "https://a.org/b.txt"]
)
def test_other_text_with_a_slash_is_no_path(text):
    assert not is_path(text)


def test_an_upload_has_no_path_of_an_option_and_its_state_still_resumes(hub, home):
    set_options(home)
    (home / "start.npy").unlink()
    train("run", "--stop-after", 12).ok()
    command = ("upload", "run", "me/model", "--with-state", "--allow-unfinished")
    Forked(*command, env=hub.env).wait().ok()
    uploaded = hub.repos["me/model"].files
    assert_no_path(uploaded, home)
    for name, content in uploaded.items():
        Path("fetched", name).parent.mkdir(parents=True, exist_ok=True)
        Path("fetched", name).write_bytes(content)

    card = uploaded["README.md"].decode()
    assert "alone does not reproduce" in card
    for key in ("norm_type.start", "norm_type.more", "optimizer.log", "optimizer.notes"):
        assert f"{key}`" in card
    assert "pre/post" in card

    gptlab("train", "fetched/run/config.yaml", "datasets", "--run-dir", "fetched/run").ok()
    train("run").ok()
    resumed, unbroken = (gpt.load(run).model.state_dict() for run in ("fetched/run", "run"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_model_that_only_started_from_a_local_file_is_exported_without_it(home):
    train("run", model__norm_type="gains", train__tokens=256).ok()
    gptlab("export", "run", "--out", "out").ok()
    assert_no_path({path.name: path.read_bytes() for path in Path("out").iterdir()}, home)
    ids = torch.arange(16)[None]
    wanted = gpt.load("run").model(ids)
    shutil.rmtree(home)
    torch.testing.assert_close(gpt.load("out").model(ids), wanted)


def test_a_model_that_needs_a_local_file_is_not_exported(home):
    train("run", model__norm_type="needy", train__tokens=256).ok()
    gptlab("export", "run", "--out", "out").refused("model.norm_type.table", "only if it exists")
    assert not Path("out").exists()


def study_files():
    return {
        name: Path("out", name).read_bytes() for name in ("report.md", "study.json", "runs.csv")
    }


def test_a_studys_report_has_no_path_of_an_option(home, started):
    set_options(home)
    write(f"{{a: {{}}, b: {{model.norm_type.start: {home}/other.npy}}}}", "[1]")
    study("--set", f"train.optimizer.log={home}/all.txt", "--set", "train.tokens=256").ok()

    assert_no_path(study_files(), home)
    assert arms()["b"]["settings"] == {"model.norm_type.start": "…/other.npy"}


def test_a_grid_of_paths_keeps_its_points_apart_without_naming_them(home, started):
    grid = f"grid: {{model.norm_type.start: [{home}/start.npy, {home}/other/start.npy]}}"
    shared = "set: {model.norm_type: gains, train.tokens: 256}\ngrid_seeds: 1"
    write("{a: {}}", "[1]", f"{shared}\n{grid}")
    for _ in range(2):
        study().ok()
    assert len(started) == 3
    assert_no_path(study_files(), home)
    one, other = arms()["a"]["grid"]
    assert one["settings"] != other["settings"]
    assert one["val_loss"] != other["val_loss"]


def test_runs_from_elsewhere_stand_side_by_side_without_their_paths(home, monkeypatch):
    train("one/run", train__tokens=256).ok()
    shutil.copytree("one/run", home / "two/run")
    gptlab("export", "one/run", "--out", home / "model").ok()
    monkeypatch.chdir("one")
    gptlab("report", "run", home / "two/run", "../confidential/model", "--out", "table").ok()
    page = Path("table/report.md").read_bytes()
    assert_no_path({"report.md": page}, home)
    assert all(name in page for name in (b"| run |", b"| two/run |", b"| model |"))
