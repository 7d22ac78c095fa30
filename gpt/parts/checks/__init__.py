"""Refuse, before training, a model whose results could not be believed or repeated."""

import torch

from gpt.errors import UserError
from gpt.model.passes import fixed_ids
from gpt.model.transformer import GPT
from gpt.parts.checks.causality import check_causal
from gpt.parts.checks.probing import TRAINING_LENGTH
from gpt.parts.checks.state import check_counters, check_state, check_weights_stay
from gpt.parts.checks.wiring import check_fused_loss, check_wiring
from gpt.parts.tiny_model import LONGEST


@torch.no_grad()
def check_model(model: GPT) -> None:
    """`model` is tiny, and has noise on its weights so that no fault hides behind a zero."""
    config = model.config
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("Every parameter of the model is frozen. Leave some to be trained.")
    ids = fixed_ids(2, min(config.context_length, LONGEST), config.vocab_size)
    short = ids[:, :TRAINING_LENGTH]
    check_wiring(model.eval(), short)
    for is_training, batch in ((False, ids), (True, short)):
        check_weights_stay(model.train(is_training), short)
        check_counters(model, short)
        check_state(model, short)
        check_causal(model, batch)
    check_fused_loss(model.eval(), short)
