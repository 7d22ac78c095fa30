"""Small models, and transformers' GPT-2 as their independent reference."""

import torch

from gpt.config import ModelConfig
from gpt.model.build import build_model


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
    peer.lm_head.weight.copy_(model.head_weight)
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
