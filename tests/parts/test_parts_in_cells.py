"""A run keeps a copy of a part that a notebook's cell defines, or refuses the part."""

import linecache
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.processes import gptlab
from torch.nn import functional as F

import gpt
from gpt.model.registry import USERS_PARTS

IMPORTS = "import gpt, torch\nfrom torch import nn\nx = torch.ones(3)\nPOWER = 3"
CELL = """
def size(x):
    return x.abs().pow(POWER).mean(-1, keepdim=True) ** (1 / POWER)

@gpt.register("norm", "cell")
class CellNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x / size(x) * self.weight
"""
OWN = {"model.norm_type": "cell"}


@pytest.fixture
def run_cell():
    """As IPython does: in a `__main__` that has no file, with the source in linecache alone."""
    namespace = {"__name__": "__main__"}

    def run(source, *, has_source=True):
        name = f"<cell {hash((source, has_source))}>"
        if has_source:
            linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        exec(compile(source, name, "exec"), namespace)

    run(IMPORTS)
    return run


def test_a_part_from_a_cell_is_kept_with_its_run(run_cell, started):
    run_cell(CELL)
    result = gpt.train("tiny", "datasets", overrides=OWN)
    Path("s.yaml").write_text("base: tiny\nseeds: [42]\nbaseline: a\narms: {a: {}}")
    assert gpt.run_study("s", "datasets", overrides=OWN).arms["a"].mean == result.test_loss

    run_cell("POWER = 4")
    with pytest.raises(gpt.UserError, match="trained with other code"):
        gpt.train("tiny", "datasets", overrides=OWN)
    assert gpt.evaluate("runs/tiny", "datasets/tiny").test_loss == result.test_loss
    USERS_PARTS.clear()  # as in another process
    assert gpt.evaluate("runs/tiny", "datasets/tiny").test_loss == result.test_loss
    gptlab("export", "runs/tiny", "--out", "out").ok()


def test_each_thread_trains_the_part_that_it_registered():
    def loss(eps, barrier):
        gpt.register("norm", "cell")(lambda width, _: torch.nn.LayerNorm(width, eps))
        barrier.wait()
        folder = f"{barrier.parties}/{eps}"
        return gpt.train("tiny", "datasets", run_dir=folder, overrides=OWN).test_loss

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(loss, [0.1, 0.2], [threading.Barrier(2)] * 2))
    assert together == [loss(eps, threading.Barrier(1)) for eps in (0.1, 0.2)]


def test_a_cell_that_is_redefined_is_not_replaced_by_the_parents_copy(run_cell):
    run_cell(CELL)
    gpt.train("tiny", "datasets", run_dir="parent", overrides=OWN, stop_after=10)
    branch = OWN | {"train.branch_from": "parent"}
    gpt.train("tiny", "datasets", run_dir="same", overrides=branch)
    run_cell("POWER = 4")
    gpt.train("tiny", "datasets", run_dir="child", overrides={"train.init_from": "parent"})
    assert "POWER = 4" in Path("child/code/notebook_parts.py").read_text()
    with pytest.raises(gpt.UserError, match="notebook_parts"):
        gpt.train("tiny", "datasets", run_dir="branch", overrides=branch)


def test_a_part_without_source_is_refused(run_cell):
    run_cell(CELL, has_source=False)
    with pytest.raises(gpt.UserError, match=r"the norm cell: .* source of CellNorm.*`imports`"):
        gpt.train("tiny", "datasets", overrides=OWN)
    assert not Path("runs").exists()


PATCHED = """
import functools
import torch.nn.functional as F
{patch}

@gpt.register("feed_forward", "cell")
class Mine(gpt.FeedForward):
    def forward(self, x):
        return {result}
"""


@pytest.fixture
def undo_patches(monkeypatch):
    for owner, name in [(F, "mish"), (gpt.FeedForward, "forward"), (torch.nn.Mish, "forward")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(F, "myact", None, raising=False)


@pytest.mark.parametrize(
    ("patch", "result", "name"),
    [
        ("F.mish = lambda x: x", "F.mish(x)", "functional.mish"),
        ("F.mish = lambda x: x", "torch.nn.functional.mish(x)", "functional.mish"),
        ("F.mish = lambda x, inplace: x", "nn.Mish()(x)", "functional.mish"),
        ("F.mish = functools.wraps(F.mish)(lambda x: x)", "F.mish(x)", "functional.mish"),
        ("def myact(x): return x\nF.myact = myact", "F.myact(x)", "functional.myact"),
        ("F.myact = lambda x: x", "getattr(F, 'my' + 'act')(x)", "functional.myact"),
        ("F.myact = functools.partial(lambda x, n: x, n=1)", "F.myact(x)", "functional.myact"),
        ("class Act(nn.Tanh): ...\nF.myact = Act()", "F.myact(x)", "functional.myact"),
        ("class Act(nn.Tanh): ...\nF.myact = Act", "F.myact()(x)", "functional.myact"),
        ("nn.Mish.forward = lambda self, x: x", "nn.Mish()(x)", "Mish.forward"),
        ("nn.Mish.forward = lambda self, x: x\nact = nn.Mish()", "act(x)", "Mish.forward"),
        ("gpt.FeedForward.forward = lambda _, x: x", "super().forward(x)", "FeedForward.forward"),
    ],
)
@pytest.mark.usefixtures("undo_patches")
def test_a_part_that_uses_a_cells_patch_to_a_library_is_refused(patch, result, name, run_cell):
    run_cell(PATCHED.format(patch=patch, result=result))
    Path("s.yaml").write_text("base: tiny\nseeds: [1]\nbaseline: a\narms: {a: {}}")
    for function, file in [(gpt.train, "tiny"), (gpt.run_study, "s")]:
        with pytest.raises(gpt.UserError, match=f"{name}, which your code has patched.*`imports`"):
            function(file, "datasets", overrides={"model.feed_forward": "cell"})
    assert not Path("runs").exists()
    assert not Path("studies").exists()


@pytest.mark.usefixtures("undo_patches")
def test_a_patch_that_is_unused_or_in_an_imported_file_is_no_obstacle(run_cell):
    Path("patch.py").write_text("import torch\ntorch.nn.functional.mish = lambda x: x")
    run_cell(PATCHED.format(patch="F.myact = lambda x: x", result="F.mish(super().forward(x))"))
    overrides = {"model.feed_forward": "cell", "imports": ["patch.py"]}
    gpt.train("tiny", "datasets", overrides=overrides, stop_after=1)
    assert "F.mish(" in Path("runs/tiny/code/notebook_parts.py").read_text()
