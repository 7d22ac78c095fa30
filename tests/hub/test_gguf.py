"""GGUF files, in a real llama.cpp where its server is on the PATH."""

import json
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from support.processes import Command, free_port, gptlab, wait_until
from support.reference import random_model
from support.runs import train

from gpt.data.tokenizer import load_tokenizer
from gpt.errors import UserError
from gpt.hub.export import export
from gpt.hub.gguf_file import export_gguf
from gpt.inference.loading import LoadedModel, load_model
from gpt.inference.sampling import Sampling, generate
from gpt.model.transformer import Block

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

TEXT = "It's  a café,\n\n\t世界 🙂 1234 !!"
ROTARY = {"positions": "rotary", "rotary_base": 500, "n_heads": 4, "emb_dim": 32}
RMS, NO_BIAS = ROTARY | {"norm_type": "pytorch_rmsnorm"}, {"bias": False}
LOW_RANK = {"name": "low_rank", "rank": 8}
MODELS = [
    ("gpt2", {}),
    ("gpt2", {"tie_weights": True, "n_kv_heads": 1, "vocab_size": 300, "bias": False}),
    ("gpt2", {"embedding": LOW_RANK, "head": LOW_RANK, "qkv_bias": True}),
    ("llama", RMS | {"feed_forward": "swiglu", "qkv_bias": True, "n_kv_heads": 2}),
    ("llama", RMS | NO_BIAS | {"feed_forward": "swiglu"}),
    ("qwen3", RMS | NO_BIAS | {"feed_forward": "swiglu", "qk_norm": True}),
    ("arcee", RMS | NO_BIAS | {"feed_forward": "squared_relu"}),
    ("starcoder2", ROTARY | {"n_kv_heads": 2, "qkv_bias": True}),
    ("stablelm", ROTARY | NO_BIAS | {"feed_forward": "swiglu", "qkv_bias": True}),
    ("nemotron", ROTARY | {"feed_forward": "squared_relu", "qkv_bias": True}),
]


@contextmanager
def llama_cpp(path):
    port, opener = free_port(), build_opener(ProxyHandler({}))
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    server = Command("llama-server", "-m", path, "--port", port, "-t", 1, "-np", 1, *exact)

    def ask(route, **body):
        request = Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        return json.load(opener.open(request))

    def is_ready():
        assert server.status is None, (server.logs / "err").read_text()[-2000:]
        with suppress(OSError):
            return ask("tokenize", content="a")

    wait_until(is_ready)
    yield ask
    server.kill()


def assert_llama_cpp_agrees(loaded, path, prompt, count):
    tokenizer = load_tokenizer(loaded.tokenizer)
    ids, end = tokenizer.encode(prompt).tolist(), tokenizer.end_of_text
    with llama_cpp(path) as ask:
        assert (
            ask("tokenize", content=TEXT, add_special=True)["tokens"]
            == tokenizer.encode(TEXT).tolist()
        )
        greedy = ask("completion", prompt=prompt, n_predict=count, temperature=0, n_probs=5)
    ours = list(generate(loaded.model, ids, end, Sampling(count, 0)))
    assert greedy["content"] == tokenizer.to_bytes(ours).decode()
    chances = loaded.model(torch.tensor([ids + ours]))[0, len(ids) - 1 :, : end + 1].log_softmax(-1)
    for row, step in zip(chances, greedy["completion_probabilities"]):
        for token in step["top_logprobs"]:
            assert token["logprob"] == pytest.approx(row[token["id"]].item(), abs=0.01)
    assert len(greedy["completion_probabilities"]) == count


def speaking_ascii(switches):
    """A random model that never picks half a character, which the server would hold back."""
    model = random_model(**switches)
    head = model.token_embedding if model.head is None else model.head
    with torch.no_grad():
        list(head.parameters())[-1][[*range(32), *range(127, 257)]] = 0
    return LoadedModel(model, "bytes", Path())


@needs_llama_cpp
@pytest.mark.parametrize(("family", "switches"), MODELS)
def test_llama_cpp_gives_our_tokens_text_and_probabilities(family, switches):
    export_gguf(loaded := speaking_ascii(switches), Path("m.gguf"))
    assert f"{family}.block_count".encode() in Path("m.gguf").read_bytes()
    assert_llama_cpp_agrees(loaded, "m.gguf", "Hello,", 8)


@pytest.mark.slow
@needs_llama_cpp
def test_so_it_does_for_openais_gpt2():
    gptlab("export", "openai-community/gpt2", "--gguf", "--out", "gpt2").ok()
    loaded = load_model("openai-community/gpt2")
    assert_llama_cpp_agrees(loaded, "gpt2/model.gguf", "The capital of France", 12)


@pytest.mark.parametrize(
    ("switches", "words"),
    [
        ({"norm_type": "pytorch_rmsnorm"}, "model.norm_type=pytorch_rmsnorm"),
        ({"logit_cap": 15}, "model.logit_cap=15"),
        ({"feed_forward": "mixture"}, "model.feed_forward=mixture"),
        ({"attention": {"name": "softmax", "scale": 0.1}}, "model.attention="),
    ],
)
def test_other_models_are_refused_by_name(switches, words):
    with pytest.raises(UserError, match=words):
        export_gguf(LoadedModel(random_model(**switches), "bytes", Path()), Path("m.gguf"))
    assert not list(Path().glob("*gguf*"))


@needs_llama_cpp
def test_llama_cpp_gets_the_chat_template_added_tokens_and_sampling():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    export(LoadedModel(random_model(vocab_size=260), "bytes", Path()), Path("out"), "out")
    model = AutoModelForCausalLM.from_pretrained("out")
    tokenizer = AutoTokenizer.from_pretrained("out", add_bos_token=True)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{% for m in messages %}[{{ m.content }}]<end>{% endfor %}"
    model.resize_token_embeddings(len(tokenizer))
    model.generation_config.update(do_sample=True, temperature=0.25, top_k=7)
    for saved in (model, tokenizer):
        saved.save_pretrained("tuned")
    export_gguf(load_model("tuned"), Path("m.gguf"))

    with llama_cpp("m.gguf") as ask:
        prompt = ask("apply-template", messages=[{"role": "user", "content": "a"}])["prompt"]
        ids = ask("tokenize", content=prompt, add_special=True)["tokens"]
        used = ask("completion", prompt="a", n_predict=0)["generation_settings"]
    assert (prompt, ids) == ("[a]<end>", tokenizer("[a]<end>").input_ids)
    assert (used["temperature"], used["top_k"]) == (0.25, 7)


def test_an_edit_to_our_own_layers_is_noticed(monkeypatch):
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda block, x, context: forward(block, x, context) + x)
    with pytest.raises(UserError, match="own logits"):
        export_gguf(LoadedModel(random_model(), "bytes", Path()), Path("m.gguf"))


def test_only_our_own_file_is_replaced_and_only_when_asked():
    train("run").ok()
    command = ("export", "run", "--gguf", "--out", "m.gguf")
    gptlab(*command).ok()
    gptlab(*command).refused("--overwrite")
    gptlab(*command, "--overwrite").ok()
    Path("m.gguf").write_bytes(b"GGUF, from elsewhere")
    gptlab(*command, "--overwrite").refused("m.gguf")
