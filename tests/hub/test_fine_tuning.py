"""An export with its own code behaves like a stock model, and comes back with added tokens."""

from pathlib import Path

import pytest
import torch
from support.processes import gptlab
from support.reference import random_ids, random_model
from support.runs import train
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from gpt.hub.export import export
from gpt.inference.loading import LoadedModel, load_model

RMS = {"norm_type": "pytorch_rmsnorm"}
MODELS = {
    "plain": RMS,
    "tied": RMS | {"tie_weights": True},
    "low-rank": RMS
    | {"embedding": {"name": "low_rank", "rank": 4}, "head": {"name": "low_rank", "rank": 4}},
    "sharing": {
        "attention": {"name": "softmax", "value_residual": True},
        "block": {"name": "standard", "shortcut": True},
    },
}


def exported(name):
    export(LoadedModel(random_model(**MODELS[name]), "bytes", Path()), Path("out"), "out")
    return reopened()


def reopened(folder="out"):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def one_step(model, size, **options):
    """On eight sequences, of which each has another number of labels."""
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < n, -100)}
        for n, ids in enumerate(random_ids(8, 12))
    ]
    arguments = TrainingArguments(
        "trainer",
        per_device_train_batch_size=size,
        gradient_accumulation_steps=8 // size,
        max_steps=1,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    (trainer := Trainer(model, arguments, train_dataset=rows)).train()
    return [trainer.state.log_history[0][key] for key in ("loss", "grad_norm")]


def test_trainer_gets_the_same_step_however_it_is_accumulated():
    whole = one_step(exported("plain"), 8)
    assert one_step(reopened(), 2) == pytest.approx(whole, 1e-4)


@pytest.mark.parametrize("name", ["plain", "sharing"])
def test_activation_checkpointing_recomputes_and_changes_no_gradient(name):
    ids, found = random_ids(2, 12), []
    for model, recomputes in ((exported(name), False), (reopened(), True)):
        passes = []
        model.model.blocks[0].register_forward_pre_hook(lambda *_, passes=passes: passes.append(1))
        if recomputes:
            model.activation_checkpointing_enable()
        model.train()(ids, labels=ids, use_cache=True).loss.backward()
        assert len(passes) == 1 + recomputes
        found.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", MODELS)
def test_hidden_states_and_embeddings_go_in_and_out(name):
    model, ids = exported(name), random_ids(2, 8)
    output, embeddings = model(ids, output_hidden_states=True), model.get_input_embeddings()(ids)
    assert len(output.hidden_states) == model.config.num_hidden_layers + 1
    assert torch.equal(model.model.logits(output.hidden_states[-1]), output.logits)
    assert torch.equal(model(inputs_embeds=embeddings).logits, output.logits)
    greedy = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(
        model.generate(inputs_embeds=embeddings, **greedy), model.generate(ids, **greedy)[:, 8:]
    )


@pytest.mark.parametrize("name", ["plain", "tied", "low-rank"])
def test_a_resized_vocabulary_keeps_the_old_logits_and_loads_again(name):
    model, ids = exported(name), random_ids(2, 8)
    before = model(ids).logits
    model.resize_token_embeddings(260)
    torch.testing.assert_close(model(ids).logits[..., :257], before)
    model.save_pretrained("again")
    ids[0, 0] = 259
    for logits in (reopened("again")(ids).logits, load_model("again").model(ids)):
        torch.testing.assert_close(logits, model(ids).logits)


def test_a_peft_adapter_trains_and_merges():
    from peft import LoraConfig, get_peft_model

    model, ids = exported("plain"), random_ids(2, 8)
    before = model(ids).logits
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    one_step(adapted, 4, learning_rate=0.01, gradient_checkpointing=True)
    after = adapted.eval()(ids).logits
    assert not torch.allclose(after, before, atol=1e-3)
    adapted.merge_and_unload().save_pretrained("merged")
    torch.testing.assert_close(load_model("merged").model(ids), after, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("norm", ["pytorch_layernorm", "lp"])
def test_an_added_token_is_sampled_and_exported(norm, zoo):
    train("run", model__norm_type=norm).ok()
    gptlab("export", "run", "--out", "out").ok()
    model, tokenizer = reopened(), AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    model.resize_token_embeddings(len(tokenizer))
    ids, adam = (
        tokenizer("a<think>b<think>c<end>d", return_tensors="pt").input_ids,
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(60):
        adam.zero_grad()
        model(ids, labels=ids).loss.backward()
        adam.step()
    for saved in (model, tokenizer):
        saved.save_pretrained("tuned")

    gptlab("export", "tuned", "--out", "again").ok()
    train("child", "--stop-after", 0, train__init_from="tuned").ok()
    for folder in ("tuned", "again", "child"):
        said = gptlab("sample", folder, "--prompt=a<think>", "--temperature=0").ok().out
        assert said == "a<think>b<think>c\n"
    again = AutoTokenizer.from_pretrained("again", trust_remote_code=True)
    assert (again("a<think>").input_ids, again.eos_token_id) == ([97, 257], 258)
    assert reopened("again").generate(ids[:, :2], max_new_tokens=9).tolist() == ids[:, :6].tolist()
