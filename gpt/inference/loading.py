"""Open a MODEL. Only weights and configs are read, and a repository's code is never run."""

from dataclasses import dataclass
from pathlib import Path

from gpt.model.transformer import GPT
from gpt.model.weights import assemble, read_header, read_tensors
from gpt.records.checkpoint import WEIGHTS_FILE


@dataclass(frozen=True)
class LoadedModel:
    model: GPT
    tokenizer: str


def load_model(name: str | Path) -> LoadedModel:
    path = Path(name) / WEIGHTS_FILE
    header = read_header(path)
    assert header
    return LoadedModel(assemble(header[0], dict(read_tensors(path)), path), header[1])
