"""A linked file computes what its modules did, and holds nothing else of them."""

from pathlib import Path

import pytest

from gpt.parts.code import read_code
from gpt.parts.extract import extract
from gpt.parts.importer import run_code

HELPERS = """
import math as m
scale, UNUSED = 3, None
def max(x): return x * scale
def root(x): return m.sqrt(x)
def private_idea(): ...
"""
CASES = [
    "from helpers import max as triple\nscale = 5\ndef f(): return triple(scale), max(1, 2)",
    "import helpers\ndef f():\n    scale = helpers.scale + 1\n    return scale, helpers.max(2)",
    "from helpers import *\ndef f(): return root(scale)",
    "from .helpers import root\nfrom . import helpers as h\ndef f(): return root(h.scale)",
    "def f():\n    from helpers import root\n    import json\n    return json.dumps(root(4))",
    "class A:\n    def g(self):\n        import helpers\n        return helpers.scale\n"
    "    def h(self):\n        from helpers import root\n        return root(4)\n"
    "    def k(self):\n        root = lambda x=1: x if x else 0\n        return root()\n"
    "def f(): return A().g(), A().h(), A().k()",
    "import pack.inner\nfrom pack import inner as i\ndef f(): return pack.inner.VALUE, i.VALUE",
    "import helpers\nscale = 7\ndef f(scale=scale):"
    " return [scale for scale in (scale, helpers.scale)]",
    "import helpers\nscale = 2\nclass A:\n    scale = scale + 1\n    twice = scale * 2\n"
    "    def g(self): return scale\ndef f(): return helpers.scale, A.scale, A.twice, A().g()",
    "T = {}\nT['a'] = 1\nT.update(b=2)\nfor k in 'cd':\n    T[k] = 3\ndef f(): return T",
    "ALL = []\n@ALL.append\ndef g(): return 4\ndef f(): return ALL[0]()",
    "import helpers\nscale = 0\ndef f():\n    global scale\n"
    "    scale += helpers.scale\n    return scale",
    "try:\n    import no_such as j\nexcept ImportError:\n    import json as j\n"
    "def f(): return j.dumps(1)",
    "import os.path, cmath as m, helpers\ndef f(): return os.path.sep, m.sqrt(-1), helpers.root(4)",
    "from dataclasses import dataclass\n@dataclass\nclass A:\n    x: int = 1\n"
    "def f(): return A().x, (lambda private_idea: private_idea)(2)",
    "private_idea = 1\ndef f():\n    private_idea = 2\n    return 'x'\n"
    "if __name__ == '__main__':\n    f = 1",
]


@pytest.mark.parametrize("source", CASES)
def test_a_linked_function_gives_the_same(source):
    Path("helpers.py").write_text(HELPERS)
    Path("pack").mkdir()
    Path("pack/inner.py").write_text("from ..helpers import scale\nVALUE = scale + 1")
    Path("main.py").write_text(f"import gpt\n{source}\ngpt.register('init', 'f')(f)")
    code = read_code([Path("main.py")], "test")
    linked = extract(code, [("init", "f")])
    assert run_code(linked)["init", "f"]() == run_code(code)["init", "f"]()
    text = linked.files["parts.py"].decode()
    assert not [
        word for word in ("def private_idea", "private_idea = 1", "helpers") if word in text
    ]


def test_a_part_without_a_name_of_its_own_is_found_by_its_registration():
    lines = [f"gpt.register('init', 'n{n}')(lambda: {n}00 + BASE)" for n in (1, 2)]
    Path("main.py").write_text("\n".join(["import gpt", "BASE = 5", *lines]))
    linked = extract(read_code([Path("main.py")], "test"), [("init", "n2")])
    assert {key: part() for key, part in run_code(linked).items()} == {("init", "n2"): 205}


@pytest.mark.parametrize("name", ["random.py", "my-parts.v2.py", "gpt.py"])
@pytest.mark.parametrize("start", [b"\xef\xbb\xbf", b"# coding: cp1252\r\n# caf\xe9\r\n"])
def test_a_file_may_have_any_name_and_be_saved_on_windows(name, start):
    lines = ["import gpt, random", "@gpt.register('init', 'f')", "def f(): return random.TWOPI"]
    Path(name).write_bytes(start + "\r\n".join(lines).encode())
    linked = extract(read_code([Path(name)], "test"), [("init", "f")])
    assert run_code(linked)["init", "f"]() == pytest.approx(6.283185)
