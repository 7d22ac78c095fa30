"""`register` tells gptlab's parts, a notebook's parts and an imported file's parts apart."""

import pickle
import sys
from pathlib import Path

import pytest
from support.runs import train
from torch import nn

import gpt
from gpt.model.registry import live_parts
from gpt.parts.binding import shipped_parts
from gpt.parts.code import Code
from gpt.parts.importer import run_code

PLUGIN = "import gpt\n@gpt.register('schedule', 'flat')\ndef flat(config): return lambda *_: {}"


@pytest.mark.parametrize(
    ("kind", "name", "factory"),
    [
        ("feed_forward", "mine", gpt.FeedForward),
        ("feed_forward", "swiglu", gpt.FeedForward),
        ("norm", "mine", nn.LayerNorm),
        ("norm", "pytorch_layernorm", nn.RMSNorm),
    ],
)
def test_a_users_name_for_a_shipped_class_leaves_the_shipped_parts_alone(kind, name, factory):
    before = shipped_parts()
    code = Code.of(
        "mine.py",
        f"import gpt\nfrom {factory.__module__} import {factory.__name__} as Part\n"
        f"gpt.register({kind!r}, {name!r})(Part)",
    )
    assert run_code(code) == {(kind, name): factory}
    assert not live_parts()
    gpt.register(kind, name)(factory)
    assert live_parts() == {(kind, name): factory}
    assert shipped_parts() == before


def test_code_that_has_run_is_pickled_without_its_parts():
    code = Code.of("mine.py", PLUGIN.format(1))
    parts = run_code(code)
    assert run_code(code) is parts
    copy = pickle.loads(pickle.dumps(code))
    assert copy == code
    assert run_code(copy).keys() == parts.keys()


@pytest.mark.parametrize(
    "line", ["import flat_plugin", "import importlib; importlib.import_module('flat_plugin')"]
)
def test_an_edit_to_a_part_from_elsewhere_on_pythons_path_is_noticed(line, monkeypatch):
    Path("elsewhere").mkdir()
    monkeypatch.syspath_prepend(Path("elsewhere").absolute())
    Path("mine.py").write_text(line)

    def train_with(rate):
        Path("elsewhere/flat_plugin.py").write_text(PLUGIN.format(rate))
        try:
            return train("run", "--stop-after", 1, imports="mine.py", train__schedule="flat")
        finally:
            sys.modules.pop("flat_plugin", None)

    train_with(1).ok()
    train_with(0.5).refused("other code")
