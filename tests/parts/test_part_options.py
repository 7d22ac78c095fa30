"""A part's options are settings like any other."""

from pathlib import Path

import pytest
from support.processes import gptlab
from support.runs import report, resolved, strict_json, train

from gpt.study.design import load_study

pytestmark = pytest.mark.usefixtures("zoo")

NARROW = "model.feed_forward"


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ([], {"name": "narrow", "hidden": 128}),
        ([f"{NARROW}.hidden=2.56e2"], {"name": "narrow", "hidden": 256}),
        ([f"{NARROW}.ACT=SiLU"], {"name": "narrow", "hidden": 128, "act": "silu"}),
        (
            [f"{NARROW}={{name: Narrow, act: silu}}"],
            {"name": "narrow", "hidden": 128, "act": "silu"},
        ),
        ([f"{NARROW}=narrow"], "narrow"),
        ([f"{NARROW}=gelu"], "gelu"),
        ([f"{NARROW}={{name: penalised, weight: 2}}"], {"name": "penalised", "weight": 2.0}),
        ([f"{NARROW}.weight=2", f"{NARROW}=penalised"], {"name": "penalised", "weight": 2.0}),
    ],
)
def test_options_go_to_the_part_that_they_were_meant_for(overrides, wanted):
    Path("deep").mkdir()
    Path("deep/base.yaml").write_text(f"extends: ../tiny\n{NARROW}: narrow")
    Path("deep/mine.yaml").write_text(f"extends: base\n{NARROW}.hidden: 128")
    config = resolved("deep/mine", *overrides)
    assert config.model_dump()["model"]["feed_forward"] == wanted


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (f"{NARROW}=narow", ["--set", "Did you mean narrow?"]),
        (f"{NARROW}={{name: narrow, hiden: 1}}", [f"{NARROW}.hiden", "Did you mean hidden?"]),
        (f"{NARROW}={{name: narrow, hidden: 1.5}}", [f"{NARROW}.hidden", "whole number"]),
        (f"{NARROW}={{name: narrow, act: tanh}}", ["'relu' or 'silu'"]),
        (f"{NARROW}={{name: penalised, weight: much}}", [f"{NARROW}.weight", "number"]),
        (f"{NARROW}.hidden=3", ["not an option of gelu"]),
        (f"{NARROW}=[a, b]", ["--set", NARROW]),
        ("model.norm_type={name: lp, power: nan}", ["finite"]),
        ("train.optimizer={name: sgd, lr: 1}", ["train.learning_rate"]),
        ("imports=zo.py", ["Did you mean zoo.py?"]),
        ("imports=[[a]]", ["should list Python files"]),
        ("model={head: tempered, tie_weights: true}", ["model.tie_weights", "model.head"]),
        ("model={embedding: factored, tie_weights: true}", ["model.tie_weights", "factored"]),
        ("model={attention: convolution, positions: rotary}", ["no layer applies it"]),
    ],
)
def test_a_bad_choice_gets_one_message(setting, words):
    train("run", "--dry-run", "--set", setting).refused(*words)


def variants(text):
    Path("s.yaml").write_text(f"base: tiny\nseeds: [1, 2]\nbaseline: a\n{text}")
    return {
        arm: [variant.config.model_dump()["model"]["feed_forward"] for variant in found]
        for arm, found in load_study("s", Path("out")).rungs[""].items()
    }


def test_a_grid_tunes_an_option_in_the_arms_that_have_it():
    arms = (
        f"arms: {{a: {{}}, b: {{{NARROW}: narrow}}, c: {{{NARROW}: {{name: narrow, hidden: 4}}}}}}"
    )
    sizes = [{"name": "narrow", "hidden": hidden} for hidden in (8, 16, 4)]
    found = variants(f"{arms}\ngrid: {{{NARROW}.hidden: [8, 16]}}")
    assert found == {"a": ["gelu"], "b": sizes[:2], "c": sizes[2:]}
    found = variants(f"arms: {{a: {{{NARROW}: [gelu, {{name: narrow, hidden: 8}}]}}}}")
    assert found == {"a": ["gelu", sizes[0]]}
    Path("s.yaml").write_text(Path("s.yaml").read_text() + f"\ngrid: {{{NARROW}.hiden: [1, 2]}}")
    gptlab("study", "s", "datasets").refused(f"{NARROW}.hiden", "any arm")


@pytest.mark.parametrize(("betas", "count"), [("[0.5, 0.6]", 1), ("[[0.5, 0.6], [0.7, 0.8]]", 2)])
def test_a_list_that_an_option_takes_is_no_grid(betas, count):
    assert (
        len(variants(f"arms: {{a: {{train.optimizer: {{name: quirky, betas: {betas}}}}}}}")["a"])
        == count
    )


def test_two_arms_can_import_two_versions_of_a_file(started):
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("imports: [zoo.py]", ""))
    Path("new").mkdir()
    Path("new/zoo.py").write_text(
        Path("zoo.py").read_text().replace("* self.weight", "* -self.weight")
    )
    variants("set: {model.norm_type: lp}\narms: {a: {imports: zoo.py}, b: {imports: new/zoo.py}}")
    gptlab("study", "s", "datasets", "--out", "out").ok()
    assert strict_json(Path("out/study.json").read_text())["arms"]["b"]["difference"] != 0
    assert report("out/runs/b/seed-1")["config"]["imports"] == ["code/zoo.py"]
