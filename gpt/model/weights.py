"""Read and write model.safetensors: weights and their config. Equal runs give equal bytes."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpt import files
from gpt.config import ModelConfig
from gpt.config.loading import read_stored
from gpt.errors import UserError, check_format, first_line
from gpt.model.build import construct
from gpt.model.outputs import Outputs
from gpt.model.transformer import GPT

FORMAT_VERSION = 2
# safetensors writes several metadata keys in random order, so everything goes under one.
METADATA_KEY = "gptlab"


class Header(BaseModel):
    """What is needed, besides the weights, to rebuild the model."""

    format: int = FORMAT_VERSION
    model: ModelConfig
    tokenizer: str
    seed: int = 0
    """Seeds the parts' constructors, which may draw values that are not among the weights."""
    outputs: Outputs = []
    """A sample of the model's logits. Format 1 has none."""


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    # safetensors leaves its file readable by the owner alone; give it an ordinary file's mode.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(_unshared(tensors), path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses a tensor that is under two names, or is not contiguous."""
    unshared = {}
    seen = set()
    for name, tensor in tensors.items():
        unshared[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return {name: tensor.contiguous() for name, tensor in unshared.items()}


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield a file's tensors one by one, so that copying them somewhere needs room for just one."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)
    except SafetensorError as error:
        raise _damaged(path, error) from error


def save_weights(path: Path, weights: Mapping[str, Tensor], header: Header) -> None:
    save_tensors(path, weights, {METADATA_KEY: json.dumps(header.model_dump())})


def checksum(weights: Mapping[str, Tensor]) -> str:
    """A hash of the weights' values, whatever kind of file they came from."""
    digest = hashlib.sha256()
    for _, tensor in sorted(weights.items()):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_metadata(path: Path) -> dict[str, Any] | None:
    """The metadata that gptlab wrote in a safetensors file, if any."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
        return None if text is None else files.parse_json(text)
    except (SafetensorError, ValueError) as error:
        raise _damaged(path, error) from error


def read_header(path: Path) -> Header | None:
    """Returns None for a file that gptlab did not write."""
    values = read_metadata(path)
    return None if values is None else parse_header(values, path, FORMAT_VERSION)


def parse_header(values: dict[str, Any], path: Path, supported_format: int) -> Header:
    try:
        check_format(path, values["format"], supported_format)
        model = read_stored(ModelConfig, values["model"], path, "model.")
        return Header.model_validate(values | {"model": model})
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from error


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def first_mismatch(
    found: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor]
) -> str | None:
    """Describe a tensor that is missing, is left over, or has another shape."""
    wanted = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for name in {**wanted, **found}:
        shape = found.get(name, "missing")
        expected = wanted.get(name, "absent")
        if shape != expected:
            return f"{name} is {shape}, and should be {expected}"
    return None


def assemble(config: ModelConfig, seed: int, weights: Mapping[str, Tensor], origin: object) -> GPT:
    """A model in evaluation mode that holds `weights`."""
    model = construct(config, seed)
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    mismatch = first_mismatch(shapes, model.state_dict())
    if mismatch:
        raise UserError(
            f"The weights of {origin} do not fit the model: {mismatch}. Use the config and the "
            "code that they were trained with."
        )
    model.load_state_dict(weights)
    return model.eval()


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path} is damaged ({first_line(error)}). Copy it again, or use another checkpoint."
    )
