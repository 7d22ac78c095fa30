import os
import shutil
import signal
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
from support import processes
from support.hub import serve_hub
from support.processes import gptlab

from gpt.data.builtin import write_fixed
from gpt.data.tokenizer import load_tokenizer
from gpt.model.registry import USERS_PARTS
from gpt.records import charts
from gpt.study.launch import LocalLauncher
from gpt.training.devices.cpu import STUDY_MODE

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # without bytecode, children start half as fast
# Two tests run at a time, and their models are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Checksums of token files are cached, and the tests' should not pile up in a user's home.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
CACHE = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = CACHE.name

TINY = """\
model: {context_length: 16, emb_dim: 32, n_heads: 2, n_layers: 2}
data:
  dataset: tiny
  tokenizer: bytes
  validation: {start: 0, tokens: 512}
  test: {start: 1000, tokens: 1024}
train:
  tokens: 2560  # 20 steps
  batch_size: 8
  microbatch_size: 8
  learning_rate: 4e-3
  checkpoint_interval: 10
  device: cpu
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def normal_signals_and_stdin(pytestconfig):
    """Undo what `&`, `nohup` or a pipe did to this process, as its children would inherit that."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) == signal.SIG_IGN:
            # pytest itself still ignores the signal, but a handler is not inherited.
            signal.signal(number, lambda *_: None)
    if not pytestconfig.getoption("usepdb"):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    write_fixed(list(topics.values()), folder / "tiny", load_tokenizer("bytes"), 0.05)
    return folder


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, datasets, request):
    """Every test runs in a folder of its own, which has tiny.yaml and datasets/tiny."""
    (tmp_path / "tiny.yaml").write_text(TINY)
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets/tiny").symlink_to(datasets / "tiny")
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr(charts, "draw_run", processes.draw_nothing)
    yield tmp_path
    processes.kill_leftovers()
    torch.use_deterministic_algorithms(False)
    USERS_PARTS.clear()


@pytest.fixture
def zoo():
    """tiny.yaml imports zoo.py, a user's file of parts."""
    shutil.copy(Path(__file__).parent / "support/zoo.py", "zoo.py")
    Path("tiny.yaml").write_text(TINY + "imports: [zoo.py]\n")


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    """Call it to become a user who has trained with nothing."""
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", tempfile.mkdtemp(dir=tmp_path))


@pytest.fixture
def started(monkeypatch):
    """A study's runs train in this process, except "crash, seed 2". Returns their names."""
    names = []

    def start(launcher, trial, arguments):
        names.append(trial.name)
        launcher.free_slots.pop()
        trial.log_file.write_text("")
        mode = {name: value for name, value in launcher.environment.items() if name == STUDY_MODE}
        if trial.name != "crash, seed 2":
            with mock.patch.dict(os.environ, mode):
                gptlab(*arguments)

    def poll(launcher, trial):
        launcher.free_slots.append({})
        return 0

    monkeypatch.setattr(LocalLauncher, "start", start)
    monkeypatch.setattr(LocalLauncher, "poll", poll)
    return names


@pytest.fixture
def hub(tmp_path):
    with serve_hub(tmp_path / "hf-home") as server:
        yield server


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return load_tokenizer("gpt2")
