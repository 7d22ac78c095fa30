"""model.safetensors: the weights with their config, and nothing that varies between equal runs."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpt import files
from gpt.config import ModelConfig
from gpt.config.loading import read_stored
from gpt.errors import UserError, check_format
from gpt.model.build import empty_model
from gpt.model.transformer import GPT

FORMAT_VERSION = 1
# safetensors writes several metadata keys in random order, so everything goes under one.
METADATA_KEY = "gptlab"


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    # safetensors leaves its file readable by the owner alone; give it an ordinary file's mode.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(dict(tensors), path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def read_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield a file's tensors one by one, so that copying them somewhere needs room for just one."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)
    except SafetensorError as error:
        raise _damaged(path, error) from error


def save_weights(
    path: Path, weights: Mapping[str, Tensor], config: ModelConfig, tokenizer: str
) -> None:
    header = {"format": FORMAT_VERSION, "model": config.model_dump(), "tokenizer": tokenizer}
    save_tensors(path, weights, {METADATA_KEY: json.dumps(header)})


def read_header(path: Path) -> tuple[ModelConfig, str] | None:
    """The model's config and its tokenizer's name, or None for a file from elsewhere."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
        if text is None:
            return None
        header = files.parse_json(text)
        check_format(path, header["format"], FORMAT_VERSION)
        return read_stored(ModelConfig, header["model"], path, "model."), header["tokenizer"]
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from error


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def first_misfit(found: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor]) -> str | None:
    """Describe a tensor that is missing, is left over, or has another shape."""
    wanted = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for name in {**wanted, **found}:
        if (shape := found.get(name, "missing")) != (right := wanted.get(name, "absent")):
            return f"{name} is {shape}, and should be {right}"
    return None


def assemble(config: ModelConfig, weights: Mapping[str, Tensor], origin: object) -> GPT:
    """An fp32 model in evaluation mode that holds `weights`."""
    model = empty_model(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if misfit := first_misfit(shapes, model.state_dict()):
        raise UserError(
            f"The weights of {origin} do not fit the model's config: {misfit}. Use the config that "
            "they were trained with."
        )
    model.load_state_dict({k: v.float().contiguous() for k, v in weights.items()}, assign=True)
    return model.eval()


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged ({error}). Copy it again, or use another checkpoint.")
