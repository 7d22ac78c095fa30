"""Save a model as Giles Thomas does, in the layout of the book."""

import json
from pathlib import Path

from safetensors.torch import save_file

HIS_NAMES = {
    "token_embedding": "tok_emb",
    "position_embedding": "pos_emb",
    "head.": "out_head.",
    "blocks": "trf_blocks",
    "attention_norm.weight": "norm1.scale",
    "attention_norm.bias": "norm1.shift",
    "feed_forward_norm.weight": "norm2.scale",
    "feed_forward_norm.bias": "norm2.shift",
    "final_norm.weight": "final_norm.scale",
    "final_norm.bias": "final_norm.shift",
    "attention.out": "att.out_proj",
    "feed_forward.up": "ff.layers.0",
    "feed_forward.out": "ff.layers.2",
    "feed_forward": "ff",
}


def save_as_his(model, folder, top):
    """With `top`'s model.json, and the tensors named as he names them."""
    c, weights = model.config, {}
    experts = c.feed_forward.options.get("experts")
    for name, tensor in model.state_dict().items():
        for ours, his in HIS_NAMES.items():
            name = name.replace(ours, his)
        names = [name.replace("tok_emb", "out_head") if c.tie_weights else name]
        if "qkv" in name:
            names = [name.replace("attention.qkv", f"att.W_{n}") for n in ("query", "key", "value")]
        elif experts and ".ff.layers" in name:
            names = [name.replace(".ff.", f".ff.experts.{e}.") for e in range(experts)]
        weights |= {n: part.clone() for n, part in zip(names, tensor.chunk(len(names)))}
    settings = c.model_dump(
        include={"vocab_size", "context_length", "emb_dim", "n_heads", "n_layers"}
    )
    if experts:
        settings["moe"] = {"num_experts": experts, "num_active_experts": 3}
    if "low_rank" in (c.embedding, c.head):
        ends = {"input_embeddings": c.embedding == "low_rank", "output_head": c.head == "low_rank"}
        settings["lore"] = {"rank": 5, **ends}
    Path(folder).mkdir(parents=True)
    Path(top, "model.json").write_text(json.dumps(settings))
    Path(top, "train.json").write_text("{}")
    save_file(weights, f"{folder}/model.safetensors")
