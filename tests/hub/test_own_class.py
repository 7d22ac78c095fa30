"""An export's own class gives each example what it gets alone, however a library feeds it."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from support.reference import random_ids, random_model, small_config
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    StaticCache,
)

from gpt.config.choice import NETWORK_KINDS
from gpt.hub import architectures
from gpt.hub.export import export
from gpt.inference.loading import LoadedModel
from gpt.parts.binding import bind
from gpt.parts.code import read_code
from gpt.parts.importer import run_code

PARTS = '''
import torch
from torch import nn
from torch.nn import functional as F

import gpt


@gpt.register("attention", "convolution")
class Convolution(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.out = nn.Conv1d(config.emb_dim, config.emb_dim, 3)

    def forward(self, x):
        return self.out(F.pad(x.mT, (2, 0))).mT


@gpt.register("attention", "padding_only")
class PaddingOnly(nn.Module):
    """It takes the newest key for the last, and only the padding from the mask."""

    def __init__(self, config, layer):
        super().__init__()
        self.layer, self.out = layer, nn.Linear(config.emb_dim, config.emb_dim)

    def forward(self, x, context):
        q = k = x[:, None]
        if context.cache is not None:
            k, _ = context.cache.update(k, k, self.layer)
        keys = torch.arange(k.size(2))
        queries = keys[-x.size(1) :, None]
        mask = keys < queries
        if context.mask is not None:
            mask = mask & context.mask[..., -1:, :]
        return self.out(F.scaled_dot_product_attention(q, k, k, mask | (keys == queries))[:, 0])


@gpt.register("head", "tempered")
class Tempered(nn.Linear):
    def __init__(self, config):
        super().__init__(config.emb_dim, config.vocab_size, bias=False)

    def forward(self, x):
        return 3 * super().forward(x)
'''
RMS, LOW_RANK = {"norm_type": "pytorch_rmsnorm"}, {"name": "low_rank", "rank": 4}
MODELS = {
    "plain": RMS,
    "modern": {"positions": "rotary", "n_kv_heads": 1, "tie_weights": True, "logit_cap": 2},
    "low-rank": RMS | {"embedding": LOW_RANK, "head": LOW_RANK},
    "convolution": {"attention": "convolution"},
    "padding-only": {"attention": "padding_only"},
    "tempered": {"head": "tempered"},
    "algebraic": {"logit_cap": 2, "logit_cap_curve": "algebraic"},
}
MIXING = ["plain", "modern", "convolution", "padding-only"]
TEXTS = ["a cat sat", "dog", "on the mat!", "it rains"]
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


def exported(name):
    """gptlab's model, and its export in transformers."""
    Path("mine.py").write_text(PARTS)
    code = read_code([Path("mine.py")], "mine")
    config = bind(small_config(**MODELS[name]), NETWORK_KINDS, run_code(code), str)
    ours = random_model(**dict(config))
    export(LoadedModel(ours, "bytes", Path(), code=code), Path("out"), "out")
    return ours, reopened()


def reopened(kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained("out", trust_remote_code=True, **options)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MIXING)
def test_packed_and_padded_examples_get_what_they_get_alone(name):
    ours, theirs = exported(name)
    ids, lengths = random_ids(2, 24), [(9, 1, 1, 13), (3, 16, 5)]  # longer than the context
    positions = torch.stack([torch.cat([*map(torch.arange, row)]) for row in lengths])
    alone = [torch.cat([ours(x[None])[0] for x in row.split(n)]) for row, n in zip(ids, lengths)]
    for mask in (None, torch.ones_like(ids)):
        assert_close(theirs(ids, mask, positions).logits, torch.stack(alone))

    ids, mask = ids[:, :8], torch.tensor([[0, 0, 1, 1, 1, 1, 1, 0], [1, 1, 0, 0, 1, 1, 1, 1]])
    for positions in (None, (mask.cumsum(1) - 1) * mask):
        for row, is_real, logits in zip(ids, mask.bool(), theirs(ids, mask, positions).logits):
            assert_close(logits[is_real], ours(row[is_real][None])[0])

    static = theirs.generate(
        ids[:, :7], attention_mask=mask[:, :7], **GREEDY, cache_implementation="static"
    )
    for row, is_real, made in zip(ids, mask.bool(), static):
        row = row[:7][is_real[:7]]
        for token in made[7:]:
            assert token == ours(row[None])[0, -1, :256].argmax()
            row = torch.cat([row, token[None]])


def test_a_static_cache_of_ones_own_is_filled_step_by_step():
    ours, theirs = exported("modern")
    ids, cache = random_ids(2, 8), StaticCache(theirs.config, max_cache_len=12)
    with torch.no_grad():
        pieces = [theirs(piece, cache=cache).logits for piece in ids.split([4, 3, 1], 1)]
    assert_close(torch.cat(pieces, 1), ours(ids))


def test_a_model_that_cannot_use_a_cache_refuses_one():
    from peft import PrefixTuningConfig, get_peft_model

    theirs, ids = exported("convolution")[1], random_ids(1, 4)
    with pytest.raises(NotImplementedError, match="KV cache"):
        theirs(ids[:, -1:], cache=theirs(ids[:, :-1]).cache)
    tuned = get_peft_model(theirs, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for use in (tuned, partial(tuned.generate, **GREEDY)):
        with pytest.raises(NotImplementedError, match="prefix tuning"):
            use(input_ids=ids)


@pytest.mark.parametrize("name", ["low-rank", "tempered"])
def test_auto_model_gives_the_features_and_a_classifier_scores_the_last(name):
    ours, ids = exported(name)[0], random_ids(2, 8, below=256)
    bare, report = reopened(AutoModel, output_loading_info=True)
    assert not any(report.values())
    assert_close(bare(ids).last_hidden_state, ours.features(ids))
    classifier = reopened(AutoModelForSequenceClassification, num_labels=3, pad_token_id=256)
    assert 0.01 < classifier.score.weight.std() < 0.03
    assert_close(classifier(ids).logits, classifier.score(ours.features(ids)[:, -1]))
    classifier.save_pretrained("out")
    again = reopened(AutoModelForSequenceClassification)
    assert_close(again(ids).logits, classifier(ids).logits)


LLAMA = RMS | {"positions": "rotary", "feed_forward": "swiglu", "n_kv_heads": 1, "qkv_bias": True}


def stock_and_own(monkeypatch, **switches):
    """The same weights in both classes."""
    loaded = LoadedModel(random_model(**switches), "bytes", Path())
    assert not export(loaded, Path("stock"), "stock")
    monkeypatch.setattr(architectures, "mismatches", lambda *_, **__: ["any"])
    assert export(loaded, Path("out"), "out")
    return AutoModelForCausalLM.from_pretrained("stock"), reopened()


@pytest.mark.parametrize("switches", [{}, LLAMA])
def test_prefix_tuning_is_that_of_a_stock_class(switches, monkeypatch):
    from peft import PrefixTuningConfig, get_peft_model

    ids, found = random_ids(2, 6), []
    for model in stock_and_own(monkeypatch, **switches):
        torch.manual_seed(0)
        tuned = get_peft_model(
            model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
        made = tuned.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **GREEDY)
        if model.config.model_type == "gptlab":
            model.activation_checkpointing_enable()  # which must not lose the prefix
        output = tuned.train()(ids, labels=ids)
        output.loss.backward()
        found.append([made, output.logits, tuned.prompt_encoder.default.embedding.weight.grad])
    assert_close(*found)

    positions = torch.arange(6).repeat(1, 2)
    assert_close(
        tuned(ids.view(1, 12), position_ids=positions).logits.view(2, 6, -1), output.logits
    )


@pytest.mark.parametrize("name", ["low-rank", "convolution"])
def test_prompt_tuning_goes_through_the_whole_embedding(name):
    from peft import PromptTuningConfig, get_peft_model

    (ours, theirs), ids = exported(name), random_ids(1, 6)
    tuned = get_peft_model(theirs, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    embeddings = torch.cat([tuned.get_prompt(1), ours.token_embedding(ids)], 1)
    wanted = ours.logits(ours.features_of(embeddings))
    assert_close(tuned(ids).logits, wanted)
    assert tuned.generate(input_ids=ids, **GREEDY)[0, 6] == wanted[0, -1, :256].argmax()


def trl_steps(kind, model, rows, steps=1, trainer=None, **options):
    """The loss and the gradient's norm at each step."""
    import trl
    from datasets import Dataset

    arguments = getattr(trl, f"{kind}Config")(
        "trainer",
        per_device_train_batch_size=4,
        max_steps=steps,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained("out", trust_remote_code=True),
        **trainer or {},
    )
    trainer.train()
    return [log[key] for log in trainer.state.log_history[:steps] for key in ("loss", "grad_norm")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modern", "low-rank", "convolution"])
def test_trl_gets_the_loss_and_gradient_of_each_text_alone(name):
    ours, _ = exported(name)
    examples = [torch.tensor([*text.encode(), 256]) for text in TEXTS]
    logits = torch.cat([ours(ids[None, :-1])[0] for ids in examples])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in examples]))
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(ours.parameters())))
    ways = [{}, {"packing": True, "max_length": 16}, {"padding_free": True, "max_length": None}]
    for options in ways:
        found = trl_steps("SFT", reopened(), [{"text": text} for text in TEXTS], **options)
        assert found == pytest.approx([loss.item(), norm.item()], 1e-4)


@pytest.mark.parametrize("name", ["tempered", "algebraic"])
def test_trl_is_refused_where_it_would_compute_other_logits(name):
    from trl.trainer.utils import add_fused_lm_head

    theirs, ids = exported(name)[1], random_ids(1, 4)
    add_fused_lm_head(theirs)
    with pytest.raises(NotImplementedError, match="transformers' Trainer"):
        theirs(ids, labels=ids, fused_lm_head=True)


def sum_of_bytes(completions, **unused):
    return [float(sum(text.encode())) for text in completions]


PAIRS = [{"prompt": t[:3], "chosen": t[3:] + "!", "rejected": "no"} for t in TEXTS]
PROMPTS = [{"prompt": text[:4]} for text in TEXTS]
ONLINE = {"num_generations": 2, "max_completion_length": 4}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "KTO", "GRPO", "RLOO"])
def test_trls_other_trainers_take_the_steps_of_a_stock_class(kind, monkeypatch):
    found = []
    for model in stock_and_own(monkeypatch, **LLAMA):
        if kind in ("DPO", "KTO"):
            found.append(trl_steps(kind, model, PAIRS, 2, {"ref_model": copy.deepcopy(model)}))
        else:
            rewards = {"reward_funcs": sum_of_bytes}
            found.append(trl_steps(kind, model, PROMPTS, 2, rewards, beta=0.0, **ONLINE))
    assert found[0][1] > 0
    assert found[1] == pytest.approx(found[0], rel=1e-4, abs=1e-5)


@pytest.mark.slow
def test_a_reward_model_takes_the_steps_of_a_stock_class(monkeypatch):
    stock_and_own(monkeypatch, **LLAMA)
    stock = AutoModelForSequenceClassification.from_pretrained("stock", num_labels=1)
    own = reopened(AutoModelForSequenceClassification, num_labels=1)
    own.score.load_state_dict(stock.score.state_dict())
    wanted = trl_steps("Reward", stock, PAIRS, 2)
    assert trl_steps("Reward", own, PAIRS, 2) == pytest.approx(wanted, 1e-3)
