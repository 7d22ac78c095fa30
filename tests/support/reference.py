"""Small models, and transformers' GPT-2 as their independent reference."""

from pathlib import Path

import torch

from gpt.config import ModelConfig
from gpt.hub.export import export
from gpt.inference.loading import LoadedModel, load_model
from gpt.inference.sampling import Sampling, generate
from gpt.model.build import build_model
from gpt.parts.code import Code


def small_config(**changes):
    sizes = {"context_length": 16, "emb_dim": 32, "n_heads": 2, "n_layers": 2, "vocab_size": 257}
    return ModelConfig(**sizes | changes)


@torch.no_grad()
def random_model(**changes):
    """Every weight is moved, so that a gain of one or a bias of zero cannot hide a mix-up."""
    model = build_model(small_config(**changes), seed=0).eval()
    rng = torch.Generator().manual_seed(1)
    for tensor in model.parameters():
        tensor += 0.1 * torch.randn(tensor.shape, generator=rng)
    return model


def random_ids(*shape, below=257):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(2))


@torch.no_grad()
def as_transformers(model):
    from transformers import GPT2Config, GPT2LMHeadModel

    c = model.config
    config = GPT2Config(
        vocab_size=c.vocab_size,
        n_positions=c.context_length,
        n_embd=c.emb_dim,
        n_layer=c.n_layers,
        n_head=c.n_heads,
        tie_word_embeddings=c.tie_weights,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    )
    peer = GPT2LMHeadModel(config)
    body = peer.transformer
    body.wte.weight.copy_(model.token_embedding.weight)
    body.wpe.weight.copy_(model.position_embedding.weight)
    body.ln_f.load_state_dict(model.final_norm.state_dict())
    peer.lm_head.weight.copy_((model.head or model.token_embedding).weight)
    for theirs, ours in zip(body.h, model.blocks):
        theirs.ln_1.load_state_dict(ours.attention_norm.state_dict())
        theirs.ln_2.load_state_dict(ours.feed_forward_norm.state_dict())
        for conv, linear in [
            (theirs.attn.c_attn, ours.attention.qkv),
            (theirs.attn.c_proj, ours.attention.out),
            (theirs.mlp.c_fc, ours.feed_forward.up),
            (theirs.mlp.c_proj, ours.feed_forward.out),
        ]:
            conv.weight.copy_(linear.weight.T)
            if linear.bias is None:
                conv.bias.zero_().requires_grad_(False)
            else:
                conv.bias.copy_(linear.bias)
    return peer


@torch.no_grad()
def assert_exports_exactly(model, code=None, is_twin=False):
    """In transformers and back in gptlab, with padding and a cache. Returns its model_type."""
    from transformers import AutoModelForCausalLM

    loaded = LoadedModel(model, "bytes", Path(), code=code or Code())
    remote_code = export(loaded, Path("out"), "out", overwrite=True)
    theirs = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=remote_code)
    ids = random_ids(2, 16, below=256)
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=1e-4, rtol=1e-5)
    loss = torch.nn.functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:])
    torch.testing.assert_close(theirs(ids, labels=ids).loss, loss)

    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    made = theirs.generate(ids[:, :5], attention_mask=mask, max_new_tokens=8, do_sample=False)
    for row, prompt in zip(made[:, 5:].tolist(), (ids[0, :5], ids[1, 2:5])):
        ours = list(
            generate(model, prompt.tolist(), 256, Sampling(8, temperature=0), cached=not code)
        )
        assert [token for token in row if token != 256] == ours

    back = load_model("out").model
    if back.config == model.config:
        assert torch.equal(back(ids), model(ids))
    else:
        assert is_twin
        torch.testing.assert_close(back(ids), model(ids), atol=1e-4, rtol=1e-5)
    return theirs.config.model_type
