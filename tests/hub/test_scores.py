"""gptlab eval --tasks, with a small local task, and other models beside our runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support.processes import gptlab
from support.runs import report, strict_json, train

from gpt.inference.loading import load_model

pytestmark = pytest.mark.slow

TASK = """\
task: words
dataset_path: json
dataset_kwargs: {data_files: {test: words.jsonl}, cache_dir: cache}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: ends
doc_to_target: 0
metric_list: [{metric: acc}]
"""
ITEMS = [
    {"start": start, "ends": ends}
    for start in ("in", "class", "if not")
    for ends in (["the", "zqx"], ["QQQ", "and"], ["is", "to"], ["a", "e"])
]


@pytest.fixture(autouse=True)
def task(workspace, monkeypatch, stranger):
    stranger()
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    Path("words.yaml").write_text(TASK)
    Path("words.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))


def chance(model, start, end):
    ids = torch.tensor(list(f"{start} {end}".encode()))
    return model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])[len(start) - 1 :].sum()


def test_scores_are_the_plain_formulas_and_go_into_the_report_and_the_card(stranger):
    train("run", model__norm_type="pytorch_rmsnorm").ok()
    (found,) = strict_json(gptlab("eval", "run", "--tasks=words.yaml", "--json").ok().out)[
        "benchmarks"
    ]
    model = load_model("run").model
    right = [
        np.argmax([chance(model, i["start"], e).item() for e in i["ends"]]) == 0 for i in ITEMS
    ]
    assert (found["value"], found["standard_error"]) == pytest.approx(
        (np.mean(right), stats.sem(right))
    )
    assert "words acc, first 4" in gptlab("eval", "run", "--tasks=words.yaml", "--limit=4").ok().out

    stranger()
    train("run", model__norm_type="pytorch_rmsnorm", data__test_sets="tiny").ok()
    assert report("run")["benchmarks"][0] == found
    gptlab("export", "run", "--out", "out").ok()
    for page in ("run/report.md", "out/README.md"):
        assert f"| words acc | {found['value']:.4f} ±" in Path(page).read_text()


def test_another_model_stands_beside_our_runs_on_their_test():
    train("run").ok()
    train("other", train__seed=1, data__test__start=3000).ok()
    gptlab("export", "other", "--out", "model").ok()
    assert "--datasets" in gptlab("report", "run", "model", "--datasets=none").ok().err
    gptlab("eval", "model", "--tasks=words.yaml").ok()
    like = strict_json(gptlab("eval", "other", "datasets/tiny", "--like=run", "--json").ok().out)
    shutil.copytree("model", "copy")
    table = gptlab("report", "run", "copy").ok().out
    row = next(line for line in table.splitlines() if line.startswith("copy"))
    assert (f"{like['test_loss']:.6f}" in row, "±" in row, "words acc" in table) == (True,) * 3
    Path("other.yaml").write_text(TASK.replace("target: 0", "target: 1"))
    gptlab("eval", "run", "--tasks=words.yaml,other.yaml").refused("one name")
    gptlab("eval", "run", "--tasks=other.yaml").ok()
    assert "words acc (version 2)" in gptlab("report", "run", "copy").ok().out


def test_bad_requests_get_one_message():
    train("run").ok()
    gptlab("eval", "run").refused("--tasks")
    Path("words.jsonl").write_text(json.dumps({"start": "a", "ends": ["b" * 40, "c"]}))
    gptlab("eval", "run", "--tasks=words.yaml").refused("context of 16")
    Path("words.jsonl").unlink()
    gptlab("eval", "run", "--tasks=words.yaml").refused("words.jsonl")


def test_an_unfinished_run_that_reads_a_local_file_is_scored_with_its_step(workspace):
    np.save("gains.npy", np.ones(32, np.float32))
    Path("mine.py").write_text(f"""
import gpt, numpy, torch

@gpt.register("norm", "needy")
class Needy(torch.nn.RMSNorm):
    def __init__(self, width, eps, table="{workspace}/gains.npy"):
        super().__init__(width, eps)
        self.weight.data.copy_(torch.from_numpy(numpy.load(table)))
""")
    train("run", "--stop-after", 2, imports="mine.py", model__norm_type="needy").ok()
    assert "2 of 20" in gptlab("eval", "run", "--tasks=words.yaml").ok().out
