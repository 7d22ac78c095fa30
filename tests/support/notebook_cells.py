"""Ordinary ways to define a part in a notebook. Each is a list of cells.

Each registers the norm `mine`, which divides x by its mean of order 3.
"""

START = """
import functools, math, dataclasses, enum, typing
from pathlib import Path
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
import gpt

class Base(nn.Module):
    power = 2

    def __init__(self, width, eps, power: float | None = None):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.power = power or self.power

    def forward(self, x):
        return x / x.abs().pow(self.power).mean(-1, keepdim=True) ** (1 / self.power) * self.weight
"""
HELPERS = """
import torch

POWER = 3

def size(x):
    return torch.mean(x.abs() ** POWER, -1, keepdim=True) ** (1 / POWER)
"""
REGISTER = '@gpt.register("norm", "mine")\n'


def with_power(expression):
    return f"""{REGISTER}class Norm(Base):
    def __init__(self, width, eps):
        super().__init__(width, eps, {expression})
"""


def with_forward(expression):
    return f"""{REGISTER}class Norm(Base):
    def forward(self, x):
        return {expression}
"""


WAYS = {
    "magics": ["%env A=1\n!true\nimport math\n" + with_power("math.sqrt(9)") + "%pwd"],
    "timed": ["%%time\n!true\n" + with_power("2"), "%%time\n!true\n" + with_power("3")],
    "captured": ["%%capture\n" + with_power("3")],
    "await": ["import asyncio\nawait asyncio.sleep(0)\n" + with_power("3")],
    "no method": [REGISTER + "class Norm(Base):\n    power = 3"],
    "redefined": [with_power("5"), with_power("3"), "class Base: pass"],
    "own name as base": [REGISTER + "class Base(Base):\n    power = 3"],
    "patched": [with_power("None"), "Norm.power = 3"],
    "patched method": [
        with_forward("x"),
        "import helpers\ndef forward(self, x):\n    size = helpers.size(x)\n    return x / size",
        "Norm.forward = forward",
    ],
    "lambda": [
        "both = [lambda w, eps: Base(w, eps, 5), lambda w, eps: Base(w, eps, 3)]",
        'gpt.register("norm", "mine")(both[1])',
    ],
    "partial": ['gpt.register("norm", "mine")(functools.partial(Base, power=3))'],
    "closure": [
        "def make(p):\n    class Norm(Base):\n        def __init__(self, width, eps):\n"
        "            super().__init__(width, eps, p)\n    return Norm",
        'for p, name in [(3, "mine"), (5, "other")]:\n    gpt.register("norm", name)(make(p))',
    ],
    "default": [
        "P = 3\n" + REGISTER + "def norm(width, eps, *, p=P):\n    return Base(width, eps, p)",
        "P = 5",
    ],
    "changed constant": ["P = 5\n" + with_power("P"), "P = 3"],
    "own module": [
        "from helpers import size\nPOWER = 5\n" + with_forward("x / size(x) + 0 * POWER")
    ],
    "aliases": [
        "from torch.nn.functional import gelu as g\nimport scipy.special",
        "from torch import nn as N",
        with_power("3 + g(N.Identity()(torch.zeros(1))).item() + float(scipy.special.erf(0))"),
    ],
    "constants": [
        "T = torch.tensor([[1, 2]], dtype=torch.bfloat16)\nA = np.arange(3.0)\nTOP = float('inf')\n"
        "HOME = Path('a/b')\nKINDS = {'x': {torch.float32}, 'y': (F.gelu, torch.device('cpu'))}\n"
        "ACT = nn.ReLU()",
        with_power("min(TOP, ACT(T).sum().item(), A.sum()) * len(HOME.parts) / len(KINDS)"),
    ],
    "arguments": [
        "import argparse\nargs = argparse.Namespace(power=3, token='secret')",
        with_power("args.power"),
    ],
    "dataclass": [
        "@dataclasses.dataclass(frozen=True)\nclass Settings:\n    power: float = 2\n"
        "    more: list[int] = dataclasses.field(default_factory=list)\nS = Settings(3)",
        with_power("S.power + len(Settings().more)"),
    ],
    "dataclass as the part": [
        REGISTER + "@dataclasses.dataclass(eq=False)\nclass Norm(Base):\n    width: int\n"
        "    eps: float\n    order: typing.Literal[2, 3] = 3\n    def __post_init__(self):\n"
        "        super().__init__(self.width, self.eps, self.order)"
    ],
    "enum and named tuple": [
        "class Order(enum.Enum):\n    LOW = 1\n    HIGH = 2\n"
        "class Pair(typing.NamedTuple):\n    a: Order\n    b: int = 1\n"
        "    def total(self):\n        return self.a.value + self.b\nPAIR = Pair(Order.HIGH)",
        with_power("PAIR.total()"),
    ],
    "kinds of method": [
        with_power("self.one() + self.two() + self.zero")
        + "    @staticmethod\n    def one(): return 1\n"
        "    @classmethod\n    def two(cls): return 2\n"
        "    @property\n    @torch.no_grad()\n    def zero(self): return 0"
    ],
    "decorators": [
        "def plus_one(f):\n    @functools.wraps(f)\n    def wrapper():\n        return f() + 1\n"
        "    return wrapper\n@functools.lru_cache\ndef one(): return 1\n"
        "@plus_one\ndef two(): return 1",
        with_power("one() + two()"),
    ],
    "decorated method": [
        "def doubled(f):\n    @functools.wraps(f)\n    def wrapper(*args):\n"
        "        return 2 * f(*args)\n    return wrapper",
        REGISTER + "class Norm(Base):\n    power = 3\n    @doubled\n"
        "    def forward(self, x):\n        return super().forward(x) / 2",
    ],
    "autograd function": [
        "from helpers import size\nclass Same(torch.autograd.Function):\n    @staticmethod\n"
        "    def forward(ctx, x): return x.clone()\n    @staticmethod\n"
        "    def backward(ctx, grad): return grad\nsame = Same.apply",
        with_forward("same(x) / size(x) * self.weight"),
    ],
}

REFUSED = {
    "cannot be written as source": [
        "import threading\nL = threading.Lock()",
        with_power("L and 3"),
    ],
    "not kept the source": [f"exec({with_power('1.5 * 2.5')!r})"],
    "over 1 MiB": ["T = torch.rand(10**5)", with_power("T.numel()")],
    "calls globals": [with_power("globals().get('P', 2)")],
    "wrapped or changed Norm.forward": [
        with_forward("x"),
        "Norm.forward = torch.no_grad()(Norm.forward)",
    ],
    "inside the function": [with_forward("x") + "        import helpers"],
    "edited.py has been edited": [
        "Path('edited.py').write_text('def power(): return 3')\n"
        "import importlib\nimportlib.invalidate_caches()\nfrom edited import power",
        "Path('edited.py').write_text('def power(): return 2.5')",
        with_power("power()"),
    ],
}
