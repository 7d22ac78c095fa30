"""What is no fault in a model, but changes how it has to be used."""

import torch
from torch import Tensor

from gpt.config import ModelConfig
from gpt.model.attention import KVCache
from gpt.model.build import construct
from gpt.model.objective import Objective
from gpt.model.passes import add_noise, fixed_ids, keeping_buffers
from gpt.model.registry import is_ours, kind_of
from gpt.model.roles import roles
from gpt.model.scalars import ADDED_LOSSES
from gpt.model.seeding import seeded
from gpt.model.transformer import GPT
from gpt.parts.checks.probing import TRAINING_LENGTH, WithoutDropout, describe, is_close
from gpt.parts.tiny_model import LONGEST, tiny_config


@torch.no_grad()
def depends_on_microbatch(model: GPT) -> bool:
    """Whether the losses that parts add to two sequences are not the mean of those for each."""
    batch = fixed_ids(
        2, min(model.config.context_length, TRAINING_LENGTH) + 1, model.config.vocab_size
    )
    batch[0] = batch[0, 0]  # so that the two are routed differently

    def added(rows: Tensor) -> Tensor:
        with keeping_buffers(model.train()), seeded("microbatch"), WithoutDropout():
            scalars = Objective(model)(rows, torch.ones(()))[1]
        return sum((v for k, v in scalars.items() if k.startswith(ADDED_LOSSES)), torch.zeros(()))

    whole = added(batch)
    return bool(whole) and not is_close((added(batch[:1]) + added(batch[1:])) / 2, whole)


def unzeroed_parts(model: GPT) -> list[str]:
    """The branches that `zero_init` and GPT-2's scaled init miss, as they name no output layer."""
    outputs = [role.name for role in roles(model) if role.is_output]
    missed = {
        describe(model, module)
        for prefix, module in model.named_modules()
        if kind_of(module) in ("attention", "feed_forward")
        and not hasattr(module, "output_layers")
        and not any(name.startswith(f"{prefix}.") for name in outputs)
    }
    return sorted(missed) if model.config.zero_init or model.config.init == "gpt2" else []


@torch.no_grad()
def is_incremental(config: ModelConfig) -> bool:
    """Whether the KV cache and padding masks work. They don't if a part mixes tokens on its own."""
    if not is_ours("embedding", config.embedding):
        return False  # it may look back for one certain token, which no probe would be sure to hold
    model = construct(tiny_config(config), 0).eval()
    add_noise(model, 0.3, seed=0)
    length = min(model.config.context_length, LONGEST)
    ids, cache = fixed_ids(1, length, model.config.vocab_size), KVCache()
    seen = torch.arange(length)
    padding = length // 3
    mask = (seen <= seen[:, None]) & (seen >= padding) | (seen == seen[:, None])
    try:
        with seeded("incremental"):
            # A part that reads context.ids may also look back for one token. It fails here.
            model.features_of(model.token_embedding(ids))
            pieces = [piece for piece in ids.tensor_split([length // 2, -1], 1) if piece.numel()]
            cached = torch.cat([model.logits(model.features(p, cache)) for p in pieces], 1)
            positions = (seen - padding).clamp(min=0)[None]
            padded = model.logits(model.features(ids, None, positions, mask[None, None]))
            return is_close(cached, model(ids)) and is_close(
                padded[:, padding:], model(ids[:, padding:])
            )
    except Exception:  # a part that was not written for them can fail in any way
        return False
