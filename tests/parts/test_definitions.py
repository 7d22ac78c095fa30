"""Which edits to a user's files change a run's code. Python itself says what each version does."""

import random

import pytest

from gpt.parts.code import Code
from gpt.parts.definitions import digest, reachable_definitions
from gpt.parts.importer import run_code

PART = '\nimport gpt\n@gpt.register("schedule", "mine")\ndef mine():\n    return {}\n'


def code_of(**files):
    files = {f"{name}.py": text.encode() for name, text in files.items()}
    return Code(files, ("main.py",), {name: name for name in files})


def identity(code):
    return digest(reachable_definitions(code, {}, [("schedule", "mine")], []).own)


def result(code):
    return run_code(code)["schedule", "mine"]()


@pytest.mark.parametrize(
    ("top", "value", "other"),
    [
        ("X = <>", "X", ""),
        ("X = {0: {}}\ninner = X[0]\ninner[1] = <>", "X", ""),
        ("X, Y = {}, {}\nfor each in (X, Y):\n    each[0] = <>", "X", ""),
        ("import torch\nX = torch.zeros(())", "gpt.log_metric('x', X.add_(<>)) or X.item()", ""),
        ("X = 0\nX += <>", "X", ""),
        ("X = []\nfor n in range(3):\n    X.append(n * <>)", "X", ""),
        ("X = 0\ndef setup(n):\n    global X\n    X = n\nsetup(<>)", "X", ""),
        ("X = {}\ndef put(n):\n    X[0] = n\n_ = put(<>)", "X", ""),
        ("T = {}\ndef add(f):\n    T[0] = f\n@add\ndef f():\n    return <>", "T[0]()", ""),
        ("def hidden():\n    return <>", "globals()['hid' + 'den']()", ""),
        ("class A:\n    n = <>\nclass B(A): ...", "B.n", ""),
        (
            "T = []\nclass A:\n def __init_subclass__(c): T.append(c.n)\nclass B(A): n = <>",
            "T",
            "",
        ),
        ("class A:\n    n = 0\nsetattr(A, 'n', <>)", "A.n", ""),
        ("def f(n=<>):\n    return n", "f()", ""),
        ("import other", "other.X", "X = <>"),
        ("import other", "getattr(other, 'X')", "X = <>"),
        ("import other\nother.X = <>", "other.f()", "X = 0\ndef f():\n    return X"),
        ("from other import *", "X", "X = <>"),
        ("from other import T\nT[0] = <>", "T", "T = {}"),
        ("def f():\n    from other import X\n    return X", "f()", "X = <>"),
        ("try:\n    from other import X\nexcept ImportError:\n    X = 0", "X", "X = <>"),
    ],
)
def test_an_edit_that_changes_the_result_changes_the_identity(top, value, other):
    one, two = (
        code_of(
            main=top.replace("<>", n) + PART.format(value.replace("<>", n)),
            other=other.replace("<>", n),
        )
        for n in "12"
    )
    assert result(one) != result(two)
    assert identity(one) != identity(two)


def test_a_part_with_a_computed_name_counts_with_its_whole_file():
    text = "import gpt\nfor name in ['mi' + 'ne']:\n    gpt.register('schedule', name)(lambda: {})"
    assert identity(code_of(main=text.format(1))) != identity(code_of(main=text.format(2)))


@pytest.mark.parametrize("seed", range(20))
def test_in_random_programs_exactly_the_functions_that_are_called_count(seed):
    rng = random.Random(seed)
    calls = [rng.sample(range(n), rng.randint(0, min(n, 2))) for n in range(8)]

    def program(edited):
        functions = [
            f"def f{n}():\n    return {int(n == edited)}" + "".join(f" + f{m}()" for m in called)
            for n, called in enumerate(calls)
        ]
        first, second = functions[:4], functions[4:]
        rng.shuffle(first)
        main = "\n".join(["from other import f0, f1, f2, f3", *second]) + PART.format("f7()")
        return code_of(main=main, other="\n".join(first))

    plain = program(None)
    for edited in map(program, range(8)):
        assert (identity(edited) == identity(plain)) == (result(edited) == result(plain))
