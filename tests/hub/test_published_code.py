"""Published code keeps what its parts need, and has no local path and no unused dict entry."""

import ast
from pathlib import Path

import pytest
import torch
from support.processes import Forked, gptlab
from support.runs import train

import gpt
from gpt.hub.code_privacy import drop_unused_entries, hide_paths
from gpt.hub.privacy import Redactor


def without_paths(source):
    tree = ast.parse(source)
    hide_paths(tree, Redactor(None).is_private)
    return ast.unparse(tree)


def without_unused_entries(source):
    tree = ast.parse(source)
    drop_unused_entries(tree)
    return ast.unparse(tree)


@pytest.mark.parametrize(
    "source",
    [
        "Path.home() / 'clients' / 'acme' / 'log.txt'",
        "os.path.join('/usr', 'acme', 'x.txt')",
        "os.path.join(root, *['clients', 'acme'])",
        "Path('clients', 'acme')",
        "Path('clients/acme')",
        "folder / f'acme-{n}.txt'",
        "folder.joinpath('acme')",
        "f'{Path.home()}/clients/acme'",
        "os.environ['DATA'] + '/acme'",
        "os.path.expanduser('~') + os.sep + 'acme'",
        "'/'.join(['/usr', 'acme'])",
        "'/usr/{}/x'.format('acme')",
        "CLIENT = 'acme'\nROOT = Path.home()\nlog = ROOT / CLIENT",
        "CF = {'client': 'acme'}\nlog = Path.cwd() / CF['client']",
        "log = Path.home()\nlog /= 'acme'",
    ],
)
def test_the_pieces_of_a_path_are_hidden(source):
    assert "acme" not in without_paths(source)


def test_a_hidden_path_needs_no_missing_folder():
    found = without_paths("open(Path.home() / 'a' / 'b' / 'c', 'w')\nos.path.join('/usr', 'b')")
    assert found == "open(Path.home() / 'a-local-path', 'w')\nos.path.join('a-local-path')"


@pytest.mark.parametrize(
    "source",
    [
        "log_metric(f'{name}/gate/mean', x / CF['scale'])",
        "log_metric('/'.join(['gate', name]), x)",
        "mode = 'pre' + '/' + 'post'",
        "mode = os.environ['MODE'] + '_norm'",
        "norm = 'rms'\ny = x / norm",
    ],
)
def test_other_strings_stay(source):
    assert without_paths(source) == source


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("C = {'s': 2, 'key': 'secret'}\nx = C['s']", 2),
        ("C: dict = dict(s=2, key='secret')\nx = C.get('s', 1) + ('t' in C)", 2),
        ("C = {'m': {'s': 2, 'key': 'secret'}}\nx = C['m']['s']", 2),
        ("C = {'m': {'a': 1, 'b': 2}, 'key': 'secret'}\nx = sum(C['m'].values())", 3),
        ("C = {}\nC['key'] = 'secret'\nC['s'] = 2\nC['s'] += 1\nx = C['s']", 3),
        ("C = {'s': 2, 'key': 'secret'}\ndef f(C, s=C['s']):\n    return C * s\nx = f(3)", 6),
        ("C = {'a': 1, 'b': 2}\nx = C['a'] + len(C)", 3),
        ("C = {'a': 1, 'b': 2}\nk = 'b'\nx = C['a'] + C[k]", 3),
        ("C = {'a': 1, 'b': 2}\nD = {**C}\nx = D['b']", 2),
    ],
)
def test_a_dict_keeps_only_the_entries_that_can_be_read(source, wanted):
    public = without_unused_entries(source)
    assert "secret" not in public
    variables = {}
    exec(public, variables)
    assert variables["x"] == wanted


PARTS = """\
import os
from pathlib import Path

import torch
from torch import nn

import gpt

KEY = "secret-key"
CF = {"s": 1.5, "momentum": 0.5, "wandb_key": KEY}
START = Path.home() / "secret-client" / "start.pt"


@gpt.register("norm", "chain")
class Chain(nn.RMSNorm):
    def __init__(self, width, eps, mode: str = "relu/tanh/sin", notes: str = "secret/a/b"):
        super().__init__(width, eps)
        self.functions = [getattr(torch, name) for name in mode.split("/")]
        if START.exists():
            self.load_state_dict(torch.load(START))

    def forward(self, x):
        x = super().forward(x)
        return CF["s"] * sum(function(x) for function in self.functions)


@gpt.register("optimizer", "noting")
class Noting(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=CF["momentum"])
        self.log = os.path.join("/home", "secret-user", "x.txt")
"""


@pytest.mark.parametrize("norm", ["chain", "{name: chain, mode: sin/cos/tanh}"])
def test_an_upload_has_what_its_parts_need_and_no_secret(hub, norm):
    Path("mine.py").write_text(PARTS)
    with Path("tiny.yaml").open("a") as config:
        config.write(f"  optimizer: noting\nmodel.norm_type: {norm}\nimports: [mine.py]\n")
    train("run", "--stop-after", 12).ok()
    command = ("upload", "run", "me/model", "--with-state", "--allow-unfinished")
    Forked(*command, env=hub.env).wait().ok()
    for name, content in hub.repos["me/model"].files.items():
        assert b"secret" not in content, name
        Path("fetched", name).parent.mkdir(parents=True, exist_ok=True)
        Path("fetched", name).write_bytes(content)
    assert "norm_type.mode" not in Path("fetched/README.md").read_text()
    ids = torch.arange(16)[None]
    assert torch.equal(gpt.load("fetched").model(ids), gpt.load("run").model(ids))

    gptlab("train", "fetched/run/config.yaml", "datasets", "--run-dir", "fetched/run").ok()
    train("run").ok()
    resumed, unbroken = (gpt.load(run).model.state_dict() for run in ("fetched/run", "run"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


NEEDS_A_FILE = """\
import os

import torch
from torch import nn

import gpt


@gpt.register("norm", "needy")
class Needy(nn.RMSNorm):
    def __init__(self, width, eps, table: str = "clients/acme/gain"):
        super().__init__(width, eps)
        with open(os.path.join(os.environ["TABLES"], table)) as file:
            self.gain = float(file.read())

    def forward(self, x):
        return self.gain * super().forward(x)
"""


def test_a_needed_file_in_another_folder_is_still_a_path(workspace, monkeypatch):
    monkeypatch.setenv("TABLES", str(workspace / "tables"))
    Path("tables/clients/acme").mkdir(parents=True)
    Path("tables/clients/acme/gain").write_text("2")
    Path("mine.py").write_text(NEEDS_A_FILE)
    Path("tiny.yaml").write_text("imports: [mine.py]\n" + Path("tiny.yaml").read_text())
    train("run", model__norm_type="needy", train__tokens=256).ok()
    gptlab("export", "run", "--out", "out").refused("model.norm_type.table")
