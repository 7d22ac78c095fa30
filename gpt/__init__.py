"""Pretrain GPT-2-small-class models, and find out whether a change helped."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpt.api import evaluate, load, run_study, train
    from gpt.config import ModelConfig, TrainConfig
    from gpt.errors import UserError
    from gpt.model.attention import Attention, Context
    from gpt.model.feed_forward import FeedForward
    from gpt.model.registry import make, register
    from gpt.model.scalars import add_loss, log_metric
    from gpt.model.transformer import Block

__version__ = "0.3.0"

# Each name is imported when it is first used, so that `import gpt` loads no torch.
_MODULES = {
    "gpt.api": ("evaluate", "load", "run_study", "train"),
    "gpt.config": ("ModelConfig", "TrainConfig"),
    "gpt.errors": ("UserError",),
    "gpt.model.attention": ("Attention", "Context"),
    "gpt.model.feed_forward": ("FeedForward",),
    "gpt.model.registry": ("make", "register"),
    "gpt.model.scalars": ("add_loss", "log_metric"),
    "gpt.model.transformer": ("Block",),
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'gpt' has no attribute {name!r}")
