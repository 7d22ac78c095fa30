"""Models from elsewhere load exactly, or are refused."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import save_file
from support.processes import ROOT, gptlab, run_ranks
from support.reference import as_transformers, random_ids, random_model
from support.runs import report, strict_json, train, weights
from torch.nn import functional as F

from gpt.data.tokenizer import GPT2_REPO
from gpt.inference.loading import load_model


def evaluate(*args):
    return strict_json(gptlab("eval", *args, "--device=cpu", "--json").ok().out)


def test_eval_repeats_the_reports_number_on_any_number_of_ranks():
    train("run", train__precision="bf16").ok()
    for model in ("run", "run/checkpoints/latest"):
        result = evaluate(model, "datasets/tiny")
        assert (result["test_loss"], result["test_tokens"]) == (report("run")["test_loss"], 1024)
    shared = strict_json(run_ranks(2, "eval", "run", "datasets/tiny", "--device=cpu", "--json").out)
    assert shared["test_loss"] == pytest.approx(result["test_loss"], abs=1e-3)
    gptlab("eval", "run", "datasets/tiny", "--start=0", "--tokens=1e9").refused("past the end")


def test_eval_of_another_model_can_follow_a_runs_test():
    train("run").ok()
    as_transformers(random_model(context_length=32)).save_pretrained("other")
    result = evaluate("other", "datasets/tiny", "--like", "run")
    assert (result["start"], result["test_tokens"], result["context_length"]) == (1000, 1024, 16)


@pytest.fixture(scope="module")
def openai():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(GPT2_REPO)


@torch.no_grad()
def test_openais_gpt2_gets_transformers_loss(openai, gpt2_tokenizer):
    gptlab("prepare", ROOT / "docs", "--out=docs", "--validation-fraction=0.5").ok()
    result = evaluate(GPT2_REPO, "docs", "--start=3", "--tokens=2048")
    ids = torch.from_numpy(load_arrays("docs/validation.safetensors")["tokens"].astype(int))[3:2052]
    rows = ids.unfold(0, 1025, 1024)
    losses = torch.stack([F.cross_entropy(openai(r[None, :-1]).logits[0], r[1:]) for r in rows])
    size = len(gpt2_tokenizer.to_bytes(ids[1:].tolist())) + (ids[1:] == 50_256).sum().item()
    bits = 1024 * losses.sum().item() / math.log(2)
    assert result["test_loss"] == pytest.approx(losses.mean().item(), abs=1e-4)
    assert result["standard_error"] == pytest.approx(losses.std().item() / math.sqrt(2), abs=1e-4)
    assert result["perplexity"] == pytest.approx(losses.mean().exp().item(), 1e-4)
    assert result["bits_per_byte"] == pytest.approx(bits / size, 1e-4)


def test_openais_gpt2_gets_transformers_greedy_text(openai, gpt2_tokenizer):
    prompt = "The capital of France is"
    ids = torch.tensor([gpt2_tokenizer.encode(prompt).tolist()])
    theirs = openai.generate(ids, max_new_tokens=20, do_sample=False)[0].tolist()
    ours = gptlab("sample", GPT2_REPO, "--prompt", prompt, "--temperature=0", "--max-tokens=20")
    assert ours.ok().out == gpt2_tokenizer.to_bytes(theirs).decode() + "\n"


def book_weights(model, prefix):
    found = {
        "tok_emb.weight": model.token_embedding.weight,
        "out_head.weight": (model.head or model.token_embedding).weight,
    }
    found["pos_emb.weight"] = model.position_embedding.weight
    modules = {"final_norm": model.final_norm}
    for i, block in enumerate(model.blocks):
        at = f"trf_blocks.{i}"
        modules |= {f"{at}.norm1": block.attention_norm, f"{at}.norm2": block.feed_forward_norm}
        modules |= {f"{at}.ff.layers.0": block.feed_forward.up}
        modules |= {f"{at}.ff.layers.2": block.feed_forward.out}
        modules[f"{at}.att.out_proj"] = block.attention.out
        found[f"{at}.att.mask"] = torch.ones(16, 16).triu(1)
        for kind, tensor in block.attention.qkv.named_parameters():
            for j, part in enumerate(["query", "key", "value"]):
                found[f"{at}.att.W_{part}.{kind}"] = tensor[32 * j : 32 * j + 32]
    for name, module in modules.items():
        handrolled = "norm" in name and "handrolled" in model.config.norm_type
        for kind, tensor in module.named_parameters():
            found[
                f"{name}.{({'weight': 'scale', 'bias': 'shift'}[kind]) if handrolled else kind}"
            ] = tensor
    return {prefix + name: tensor.detach().clone() for name, tensor in found.items()}


def save_book(model, prefix=""):
    Path("book").mkdir()
    sizes = {"vocab_size", "context_length", "emb_dim", "n_heads", "n_layers", "drop_rate"}
    Path("book/model.json").write_text(json.dumps(model.config.model_dump(include=sizes)))
    save_file(book_weights(model, prefix), "book/model.safetensors")


@pytest.mark.parametrize(
    ("prefix", "switches"),
    [
        ("", {}),
        ("model.", {"qkv_bias": True, "tie_weights": True}),
        *(("", {"norm_type": f"{who}_rmsnorm"}) for who in ("handrolled", "pytorch")),
        *(("module.", {"norm_type": norm}) for norm in ("pytorch_layernorm", "no_norm")),
    ],
)
def test_the_books_layout_loads(prefix, switches):
    model = random_model(**switches)
    save_book(model, prefix)
    assert torch.equal(load_model("book").model(random_ids(2, 16)), model(random_ids(2, 16)))


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_pickled_tensors_load_and_pickled_code_never_runs():
    save_book(model := random_model())
    Path("book/model.safetensors").unlink()
    torch.save(book_weights(model, ""), "book/model.pth")
    assert torch.equal(load_model("book").model.head.weight, model.head.weight)
    torch.save({"weight": Trap()}, "book/model.pth")
    gptlab("sample", "book").refused("holds code")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"activation_function": "relu"}, ["activation_function"]),
        ({"model_type": "bert"}, ["bert"]),
        ({"n_layer": 1}, ["do not fit"]),
        ({"n_head": "many"}, ["config.json", "n_heads"]),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(change, words):
    as_transformers(random_model()).save_pretrained("other")
    config = Path("other/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    gptlab("sample", "other").refused(*words)


def test_what_is_not_a_model_is_refused():
    gptlab("sample", "datasets/typo").refused("neither a folder nor a Hub id")
    gptlab("sample", "datasets").refused("no checkpoints")
    as_transformers(random_model(vocab_size=300)).save_pretrained("other")
    Path("other/vocab.json").write_text('{"hallo": 0}')
    gptlab("sample", "other").refused("not GPT-2's vocabulary")


def test_init_from_takes_a_models_shape_and_weights_and_resumes_without_it():
    train("first", model__norm_type="pytorch_rmsnorm", model__qkv_bias=True).ok()
    train("second", "--stop-after", 0, train__init_from="first").ok()
    assert weights("second") == weights("first")
    train("wide", train__init_from="first", model__emb_dim=64).refused("do not fit")
    train("heads", train__init_from="first", model__n_heads=4).refused("model.n_heads")

    before = report("first")["test_loss"]
    shutil.rmtree("first")
    train("second", train__init_from="first").ok()
    assert report("second")["test_loss"] < before
