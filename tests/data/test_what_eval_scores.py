"""Which tokens `gptlab eval` scores, of a text and of a dataset."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import gptlab
from support.runs import report, strict_json, train
from support.texts import json_lines

from gpt.inference.loading import load_model


def measured(*args):
    return strict_json(gptlab("eval", *args, "--json").ok().out)


def check_every_byte_is_scored(texts):
    Path("a.jsonl").write_bytes(json_lines(texts, "body"))
    found = measured("run", "a.jsonl", "--text-column=body")

    ids = torch.tensor([i for text in texts for i in (256, *text.encode())])
    model, windows = load_model("run").model, zip(ids[:-1].split(16), ids[1:].split(16))
    total = sum(
        torch.nn.functional.cross_entropy(model(x[None])[0].double(), y, reduction="sum").item()
        for x, y in windows
    )
    assert found["test_tokens"] == len(ids) - 1
    assert found["test_loss"] == pytest.approx(total / (len(ids) - 1), 1e-5)
    assert found["bits_per_byte"] == pytest.approx(found["test_loss"] / np.log(2))


def test_eval_scores_every_byte_of_a_text():
    train("run").ok()
    for texts in (["x"], ["sixteen bytes..."], ["An essay, é. " * 9, "And more"]):
        check_every_byte_is_scored(texts)


def test_an_export_is_measured_on_its_runs_test_slice():
    train("run").ok()
    gptlab("export", "run", "--out", "out").ok()
    found = measured("out", "datasets/tiny")
    assert (found["start"], found["test_loss"]) == (1000, pytest.approx(report("run")["test_loss"]))
