"""What is no fault in a model, but changes how it has to be used."""

import torch
from torch import Tensor

from gpt.config import ModelConfig
from gpt.data.batches import Batch
from gpt.model.attention import KVCache
from gpt.model.build import construct
from gpt.model.objective import Loss, Objective
from gpt.model.passes import add_noise, fixed_ids, keeping_buffers
from gpt.model.registry import is_ours, kind_of
from gpt.model.roles import roles
from gpt.model.scalars import ADDED_LOSSES
from gpt.model.seeding import seeded
from gpt.model.transformer import GPT
from gpt.parts.checks.probing import TRAINING_LENGTH, WithoutDropout, describe, is_close
from gpt.parts.checks.tested import is_tested
from gpt.parts.tiny_model import LONGEST, noisy_tiny_model, tiny_config


@torch.no_grad()
def depends_on_microbatch(config: ModelConfig, own_loss: Loss | None = None) -> bool:
    """Whether the loss of two sequences is not the mean of their own losses."""
    if is_tested(config) and not own_loss:  # of our parts, only the mixture adds a loss
        has_balance = config.feed_forward.options.get("balance") != 0
        return config.feed_forward == "mixture" and has_balance
    model = noisy_tiny_model(config).train()
    length = min(config.context_length, TRAINING_LENGTH)
    sequences = fixed_ids(2, length + 1, model.config.vocab_size)
    sequences[0] = sequences[0, 0]  # so that the two are routed differently

    def losses(rows: Tensor) -> Tensor:
        """The total, and apart from it the added losses, which may be far smaller."""
        batch = Batch.from_sequences(rows)
        with keeping_buffers(model), seeded("microbatch"), WithoutDropout():
            objective = Objective(model, loss=own_loss)
            total, scalars = objective(batch, torch.tensor(1 / batch.target_count))
        added = [value for name, value in scalars.items() if name.startswith(ADDED_LOSSES)]
        return torch.stack([total if own_loss else torch.zeros(()), sum(added, torch.zeros(()))])

    apart = (losses(sequences[:1]) + losses(sequences[1:])) / 2
    return not all(map(is_close, apart, losses(sequences)))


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
    if is_tested(config):
        return True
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
