"""What a user adds to an export in transformers is still there when it is exported again."""

import json
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader
from support.reference import random_ids, random_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpt.errors import UserError
from gpt.hub.export import export
from gpt.hub.gguf_file import export_gguf
from gpt.inference.loading import LoadedModel, load_model

TEMPLATE = "{% for m in messages %}«{{ m.content }}»\n{% endfor %}"
LLAMA = {"norm_type": "pytorch_rmsnorm", "positions": "rotary", "feed_forward": "swiglu"}


def exported(tokenizer="bytes", **switches):
    export(LoadedModel(random_model(**switches), tokenizer, Path()), Path("out"), "out")
    return opened("out")


def opened(folder):
    kinds = (AutoModelForCausalLM, AutoTokenizer)
    return [kind.from_pretrained(folder, trust_remote_code=True) for kind in kinds]


def saved(*things):
    for thing in things:
        thing.save_pretrained("tuned")
    return load_model("tuned")


def exported_again(*things):
    """Twice, since an export must also read back what it wrote."""
    export(saved(*things), Path("first"), "first")
    export(load_model("first"), Path("again"), "again")
    return opened("again")


def test_nothing_counts_as_added_to_a_plain_export():
    things = exported(vocab_size=300)
    assert load_model("out").added_tokens == saved(*things).added_tokens == {}


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, TEMPLATE + "{# long #}" * 7000, {"default": TEMPLATE, "tool_use": "tools"}],
    ids=["one", "long", "several"],
)
def test_a_chat_template_is_kept_without_any_added_token(template):
    model, tokenizer = exported()
    tokenizer.chat_template = template
    assert exported_again(model, tokenizer)[1].chat_template == template
    export_gguf(load_model("again"), Path("m.gguf"))
    default = template["default"] if isinstance(template, dict) else template
    assert GGUFReader("m.gguf").fields["tokenizer.chat_template"].contents() == default


def test_the_tokenizers_other_settings_are_kept():
    model, _ = exported()
    settings = {"padding_side": "left", "truncation_side": "left", "model_max_length": 12}
    tokenizer = AutoTokenizer.from_pretrained(
        "out", add_bos_token=True, add_prefix_space=True, **settings
    )
    roles = {"pad_token": "!", "sep_token": "<sep>", "extra_special_tokens": ["<tool>"]}
    tokenizer.add_special_tokens(roles)
    model.resize_token_embeddings(len(tokenizer))
    model, again = exported_again(model, tokenizer)
    for name in (*settings, "special_tokens_map", "all_special_ids"):
        assert getattr(again, name) == getattr(tokenizer, name), name
    texts, options = ["a<sep>b!<tool>", "a", "a" * 20], {"padding": True, "truncation": True}
    assert dict(again(texts, **options)) == dict(tokenizer(texts, **options))
    assert model.generation_config.pad_token_id == ord("!")
    with pytest.raises(UserError, match="adds a space"):
        export_gguf(load_model("again"), Path("m.gguf"))


def test_the_generation_config_is_kept():
    model, tokenizer = exported(vocab_size=260)
    tokenizer.add_tokens(["<never>"])
    model.resize_token_embeddings(len(tokenizer))
    settings = {"do_sample": True, "temperature": 0.5, "eos_token_id": [256, 10], "min_length": 0}
    model.generation_config.update(**settings, suppress_tokens=[7, 260, 257, 258, 259])
    assert exported_again(model, tokenizer)[0].generation_config == model.generation_config
    assert load_model("again").text_tokenizer().other_ends == (256, 10)


@pytest.mark.parametrize(
    ("name", "size", "norm"),
    [
        ("bytes", 300, "pytorch_layernorm"),
        ("bytes", 300, "pytorch_rmsnorm"),
        ("gpt2", 50_304, "pytorch_layernorm"),
    ],
)
def test_an_added_token_can_be_generated_and_a_spare_id_cannot(name, size, norm):
    model, tokenizer = exported(name, vocab_size=size, norm_type=norm)
    tokenizer.add_tokens(["<think>"])
    model.resize_token_embeddings(len(tokenizer))
    (added,) = tokenizer("<think>").input_ids
    favoured = [[[added], 50.0], [[size - 1], 100.0]]
    for theirs, words in [(model, tokenizer), exported_again(model, tokenizer)]:
        made = theirs.generate(random_ids(1, 2), max_new_tokens=1, sequence_bias=favoured)
        assert words.decode(made[0, 2:]) == "<think>"
    ours = load_model("again").text_tokenizer()
    assert ours.encode("a<think>").tolist() == tokenizer("a<think>").input_ids
    assert ours.to_bytes([size - 1, added]) == b"<think>"


def test_a_token_that_took_a_spare_id_of_an_earlier_export_is_no_longer_suppressed():
    model, _ = exported(vocab_size=260)
    earlier = AutoTokenizer.from_pretrained(Path(__file__).parents[1] / "stored/format-2-export")
    earlier.add_tokens(["<think>"])
    model, tokenizer = exported_again(model, earlier)
    assert tokenizer("<think>").input_ids == [257]
    assert model.generation_config.suppress_tokens == [258, 259]


def test_the_folder_that_a_tokenizer_was_read_from_is_not_exported():
    saved(*exported())
    path = Path("tuned/tokenizer_config.json")
    places = dict.fromkeys(["name_or_path", "tokenizer_file"], "/home/me")
    path.write_text(json.dumps(json.loads(path.read_text()) | places))
    export(load_model("tuned"), Path("again"), "again")
    assert "/home/me" not in Path("again/tokenizer_config.json").read_text()


@pytest.mark.parametrize(
    ("switches", "changes"),
    [
        ({}, {"layer_norm_epsilon": 0.1}),
        (LLAMA, {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ({"logit_cap": 15}, {"logit_cap": 1}),
    ],
)
def test_a_setting_of_the_model_that_was_changed_is_read(switches, changes):
    exported(**switches)
    model = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True, **changes)
    with torch.no_grad():
        next(model.parameters()).mul_(2)
    ids = random_ids(2, 8)
    torch.testing.assert_close(saved(model).model(ids), model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("content", ['{"eos_token_id": "end"}', '{"top_k": 5,}'])
def test_a_damaged_generation_config_is_refused(content):
    exported()
    Path("out/generation_config.json").write_text(content)
    with pytest.raises(UserError, match=r"generation.config"):
        load_model("out")


def test_scaled_rotary_positions_are_refused():
    model, _ = exported(**LLAMA)
    model.config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}
    with pytest.raises(UserError, match="rope_type is linear"):
        saved(model)
