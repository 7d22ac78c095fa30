"""Opening Giles Thomas's run folders, and GPT-2 weights that other scripts saved."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.book import save_as_his
from support.processes import gptlab
from support.reference import as_transformers, random_ids, random_model

import gpt

LOW = {"name": "low_rank", "rank": 5}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_weights": True},
        {"feed_forward": {"name": "mixture", "experts": 11, "active": 3}},
        {"embedding": LOW},
        {"head": LOW},
        {"embedding": LOW, "head": LOW},
    ],
)
def test_book_runs_and_checkpoints_open_as_they_are(changes):
    model, early, ids = random_model(**changes), random_model(**changes), random_ids(2, 16)
    early.final_norm.bias.data += 1
    save_as_his(early, "his/checkpoints/20260101Z120000-iteration-9", "his")
    save_as_his(model, "his/checkpoints/20260101Z120000-iteration-10", "his")
    save_as_his(model, "flat", "flat")
    assert torch.equal(gpt.load("his").model(ids), model(ids))
    Path("his/checkpoints/best").symlink_to("20260101Z120000-iteration-9")
    Path("his/checkpoints/latest").symlink_to("20260101Z120000-iteration-10")
    for name in (
        "flat",
        "his",
        "his/checkpoints/latest",
        "his/checkpoints/latest/model.safetensors",
    ):
        assert torch.equal(gpt.load(name).model(ids), model(ids))
    assert torch.equal(gpt.load("his/checkpoints/best").model(ids), early(ids))
    gptlab("export", "his", "--out", "out").ok()


@pytest.mark.parametrize(
    "stated", [{"norm_type": "GroupNorm"}, {"groups": 4}, {"activation": "relu"}]
)
def test_a_folder_that_says_it_is_another_function_is_refused(stated):
    save_as_his(random_model(), "flat", "flat")
    path = Path("flat/model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | stated))
    gptlab("sample", "flat").refused(*stated)


def test_a_book_run_whose_latest_is_gone_does_not_open_an_older_one():
    save_as_his(random_model(), "his/checkpoints/1-iteration-9", "his")
    Path("his/checkpoints/latest").symlink_to("2-iteration-10")
    gptlab("sample", "his").refused("latest")


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_a_gpt2_that_was_saved_from_inside_a_wrapper_loads(prefix):
    peer, ids = as_transformers(random_model(qkv_bias=True)), random_ids(2, 16)
    peer.save_pretrained("other")
    save_file({prefix + k: v for k, v in peer.state_dict().items()}, "other/model.safetensors")
    torch.testing.assert_close(gpt.load("other").model(ids), peer(ids).logits, atol=1e-4, rtol=1e-4)
