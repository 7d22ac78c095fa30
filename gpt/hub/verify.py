"""Load an export in transformers, and compare it with our model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gpt.config import ModelConfig
from gpt.errors import first_line
from gpt.hub.architectures import CODE_FILE
from gpt.model.outputs import computes, record_outputs
from gpt.model.passes import fixed_ids
from gpt.model.transformer import GPT
from gpt.parts.checks.probing import is_close

MODULE = "gptlab_export"
PACKED_LENGTH = 16


def problem_in_transformers(folder: Path, model: GPT, has_outputs: bool) -> str | None:
    """If our own logits overflow, `has_outputs` is false and only the loading is checked."""
    try:
        with quietly(), model_class(folder) as kind:
            theirs, report = kind.from_pretrained(folder, output_loading_info=True)
            outputs = record_outputs(model, lambda ids: theirs(ids).logits)
            uses_mask = getattr(theirs.config, "is_incremental", False)
            if has_outputs and uses_mask and not _keeps_examples_apart(theirs, model.config):
                return "its packed examples attend to each other"
    except OSError:
        raise
    except Exception as error:  # from transformers, or from any part
        return f"it fails with {type(error).__name__} ({first_line(error)})"
    mismatches = {*report["missing_keys"], *report["unexpected_keys"]}
    if mismatches:
        return f"the weight {min(mismatches)} is missing or has no place"
    if has_outputs and not (outputs and computes(model, outputs)):
        return "its logits are not ours"
    return None


@torch.no_grad()
def _keeps_examples_apart(theirs: Any, config: ModelConfig) -> bool:
    length = min(config.context_length, PACKED_LENGTH)
    ids = fixed_ids(2, length, config.vocab_size)
    packed = theirs(ids.view(1, -1), position_ids=torch.arange(length).repeat(1, 2)).logits
    return is_close(packed.reshape(2, length, -1), theirs(ids).logits)


@contextmanager
def model_class(folder: Path) -> Iterator[Any]:
    """The class that loads an export. Running its code here keeps it out of transformers' cache."""
    import transformers

    path = folder / CODE_FILE
    if not path.exists():
        yield transformers.AutoModelForCausalLM
        return
    module = sys.modules[MODULE] = ModuleType(MODULE)
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
        yield module.GptlabForCausalLM
    finally:
        del sys.modules[MODULE]


@contextmanager
def quietly() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
