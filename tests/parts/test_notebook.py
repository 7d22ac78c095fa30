"""Parts that are defined in the cells of a real IPython kernel."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from jupyter_client import KernelManager
from support.notebook_cells import HELPERS, REFUSED, START, WAYS, with_power
from support.processes import TIMEOUT, gptlab
from support.runs import assert_same_run, report

import gpt
from gpt.parts.code import Code
from gpt.parts.extract import extract
from gpt.parts.importer import run_code

pytestmark = pytest.mark.slow

WRITE_COPY = """
from gpt.model.registry import USERS_PARTS
from gpt.parts.notebook import write_down
copy = write_down({{{key}: USERS_PARTS[{key}]}})
Path("copy.txt").write_bytes(copy.files["notebook_parts.py"])
"""
TRAIN = "gpt.train('tiny.yaml', 'datasets', run_dir='run', overrides={'model.norm_type': 'mine'})"


class CellError(Exception):
    pass


@pytest.fixture(scope="module")
def kernel():
    with tempfile.TemporaryDirectory() as home:
        Path(home, "helpers.py").write_text(HELPERS)
        manager = KernelManager(transport="ipc", ip=f"{home}/kernel")
        manager.kernel_spec.argv[0] = sys.executable
        manager.start_kernel(cwd=home, env=os.environ | {"IPYTHONDIR": home})
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(TIMEOUT)
            client.execute_interactive("import helpers", timeout=TIMEOUT)
            yield client
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.fixture
def run_cells(kernel, workspace):
    def run(*cells):
        for cell in cells:
            reply = kernel.execute_interactive(cell, timeout=TIMEOUT, output_hook=lambda _: None)
            if reply["content"]["status"] != "ok":
                raise CellError("{ename}: {evalue}".format(**reply["content"]))

    run(f"import os\nos.chdir({str(workspace)!r})", START)
    return run


def copy_of(run_cells, kind):
    run_cells(WRITE_COPY.format(key=(kind, "mine")))
    return Path("copy.txt").read_text()


@pytest.mark.parametrize("way", WAYS)
def test_the_copy_computes_the_parts_formula_in_another_process(way, run_cells):
    run_cells(*WAYS[way])
    text = copy_of(run_cells, "norm")
    assert "secret" not in text
    code, x = Code.of("copy.py", text), torch.randn(2, 8)
    expected = x / (torch.linalg.vector_norm(x, 3, -1, keepdim=True) / 8 ** (1 / 3))
    exported = extract(code, [("norm", "mine")])
    for version in (code, exported):
        torch.testing.assert_close(run_code(version)["norm", "mine"](8, 1e-5)(x), expected)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_part_that_cannot_be_copied_is_refused_before_the_run_starts(cause, run_cells):
    run_cells(*REFUSED[cause])
    with pytest.raises(CellError, match=f"UserError: .*the norm mine: .*{cause}.*`imports`"):
        run_cells(TRAIN)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "cell",
    [
        "Mine = torch.optim.Adagrad",
        "class Mine(torch.optim.Adagrad): pass",
        "class Mine(torch.optim.Adagrad):\n    @torch.no_grad()\n"
        "    def step(self): super().step()",
    ],
)
def test_trying_an_optimizer_out_does_not_change_its_copy(cell, run_cells):
    run_cells(cell, "gpt.register('optimizer', 'mine')(Mine)")
    text = copy_of(run_cells, "optimizer")
    run_cells("Mine([torch.ones(1)])")
    assert copy_of(run_cells, "optimizer") == text
    assert issubclass(run_code(Code.of("c.py", text))["optimizer", "mine"], torch.optim.Adagrad)


def test_a_run_from_a_kernel_is_that_of_the_same_part_in_a_file(run_cells):
    run_cells(*WAYS["timed"], TRAIN)
    Path("mine.py").write_text(START + with_power("3"))
    overrides = {"model.norm_type": "mine", "imports": ["mine.py"]}
    gpt.train("tiny.yaml", "datasets", run_dir="file", overrides=overrides)
    assert_same_run("run", "file")
    loss = gpt.evaluate("run", "datasets/tiny").test_loss
    assert loss == report("run")["test_loss"]
    gptlab("export", "run", "--out", "out").ok()
