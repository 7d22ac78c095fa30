"""Read a model folder that is not a checkpoint: GPT-2, the book's layout, or our own export."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from gpt import files
from gpt.config import Config, ModelConfig
from gpt.config.loading import complaint, read_stored
from gpt.config.schema import VOCAB_SIZES
from gpt.data.tokenizer import gpt2_words
from gpt.errors import UserError, first_line
from gpt.inference import book
from gpt.model.build import empty_model
from gpt.model.layouts import GPT2, SHAPE_KEYS, STOCK_LAYOUTS, Weights, with_zero_biases
from gpt.model.weights import Header, parse_header, read_tensors
from gpt.records.checkpoint import Manifest

CONFIG_FILES = ("model.json", "config.json")
TOKENIZER_FILES = ("vocab.json", "tokenizer.json")
PICKLED_FILES = ("pytorch_model.bin", "model.pth")
EXPORT_KEY = "gptlab"
EXPORT_FORMAT = 2

# The values that gptlab supports, for settings of transformers that it does not have itself.
PLAIN_GPT2 = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}
PLAIN_LLAMA = {"rope_type": ("default",), "hidden_act": ("silu",), "use_sliding_window": (False,)}
# Our name for each setting of a Llama or Qwen3 that can change after its export, and theirs.
LLAMA_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rotary_base": "rope_theta",
    "tie_weights": "tie_word_embeddings",
}
# What torch.compile and DDP put into the names of the weights that they wrap.
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")


def read_foreign(folder: Path, name: object) -> tuple[Header, Weights, bool]:
    """Returns the header, the weights under our names, and whether it has a user's parts."""
    path = _first_file(folder, CONFIG_FILES) or book.config_of_checkpoint(folder)
    if path is None:
        raise UserError(
            f"{name} has no checkpoints, config.json or model.json. Name a run folder, a "
            "checkpoint folder or a model's folder. Merge an adapter into its model first."
        )
    settings = read_json(path)
    weights = _read_weights(folder, name)
    try:
        if EXPORT_KEY in settings:
            header, weights = _from_export(settings, weights, path)
            return header, weights, bool(settings[EXPORT_KEY].get("parts"))
        weights = {WRAPPERS.sub("", key): tensor for key, tensor in weights.items()}
        if settings.get("model_type") == "gpt2":
            config, weights = _from_gpt2(settings, weights, path)
        elif book.is_book(weights):
            config, weights = book.read_book(settings.get("cfg", settings), weights)
        else:
            raise UserError(
                f"{name} is a model of type {settings.get('model_type')}. gptlab reads GPT-2, the "
                "book's layout and its own exports; use transformers for this one."
            )
    except ValidationError as error:
        raise UserError(f"{path}: {complaint(error)[1]}") from error
    return Header(model=config, tokenizer=_tokenizer_of(folder, config)), weights, False


def was_trained_on(folder: Path) -> bool:
    """Whether this is an export whose weights have changed. transformers keeps our record then."""
    record = files.peek_json(folder / "config.json").get(EXPORT_KEY)
    if not isinstance(record, dict):
        return False
    path = folder / "model.safetensors"
    return not path.is_file() or record.get("sha256", {}).get(path.name) != files.checksum(path)


def exported_run(folder: Path) -> Manifest | None:
    path = folder / "config.json"
    run = files.peek_json(path).get(EXPORT_KEY, {}).get("run")
    if not run:
        return None
    read_stored(Config, run.get("config"), path)
    try:
        return Manifest.model_validate(run)
    except ValidationError as error:
        raise UserError(f"{path}: {EXPORT_KEY}.run.{complaint(error)[1]}") from error


def _from_export(settings: dict[str, Any], weights: Weights, path: Path) -> tuple[Header, Weights]:
    header = parse_header(settings[EXPORT_KEY], path, EXPORT_FORMAT)
    config = ModelConfig.model_validate(dict(header.model) | _current_settings(settings, path))
    header.model = config
    layout = STOCK_LAYOUTS.get(settings["model_type"])
    if layout is None:
        return header, {k.removeprefix("model."): v for k, v in weights.items()}

    # transformers' class may have biases that the model lacks. They are zero until fine-tuning.
    biased = config.model_copy(update={"qkv_bias": True, "bias": True})
    weights = layout.read(weights, biased)
    own = empty_model(config).state_dict()
    added = {name for name in weights if name.endswith(".bias") and name not in own}
    if any(weights[name].any() for name in added):
        return header.model_copy(update={"model": biased}), with_zero_biases(weights, "blocks.")
    return header, {k: v for k, v in weights.items() if k not in added}


def _current_settings(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """Our settings as transformers' config has them, which may have changed since an export."""
    supported: dict[str, Any]
    if settings["model_type"] == "gpt2":
        keys, supported = SHAPE_KEYS, PLAIN_GPT2
    elif settings["model_type"] in STOCK_LAYOUTS:
        keys, supported = LLAMA_KEYS, PLAIN_LLAMA
        rotary = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
        settings = settings | rotary
    else:
        return {key: settings[key] for key in ModelConfig.model_fields if key in settings}
    for key, allowed in supported.items():
        if settings.get(key, allowed[0]) not in allowed:
            raise UserError(
                f"{path}: {key} is {settings[key]}, and gptlab has only {allowed[0]}. Use "
                "transformers for this model."
            )
    return {ours: settings[theirs] for ours, theirs in keys.items() if theirs in settings}


def _from_gpt2(
    settings: dict[str, Any], weights: Weights, path: Path
) -> tuple[ModelConfig, Weights]:
    values = {"tie_weights": True, "qkv_bias": True, "norm_type": "pytorch_layernorm"}
    values |= _current_settings(settings, path)
    hidden = settings.get("n_inner")
    width: Any = values.get("emb_dim", 768)
    if hidden and hidden != 4 * width:
        values["feed_forward"] = {"name": "gelu", "expansion": hidden / width}
    config = ModelConfig.model_validate(values)
    untied = config.model_copy(update={"tie_weights": False})
    weights = {
        re.sub(r"^(?!transformer\.|lm_head\.)", "transformer.", key): tensor
        for key, tensor in weights.items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # causal masks
    }
    weights = GPT2.read(weights, untied)
    return book.tie_if_equal(untied, weights) if config.tie_weights else (config, weights)


def _tokenizer_of(folder: Path, config: ModelConfig) -> str:
    if config.vocab_size == VOCAB_SIZES["bytes"]:
        return "bytes"
    path = _first_file(folder, TOKENIZER_FILES)
    if path:
        ids = read_json(path)
        if path.name == "tokenizer.json":
            ids = ids.get("model", {}).get("vocab")
        if isinstance(ids, dict):  # an export also has words for its added and spare ids
            ids = {word: number for word, number in ids.items() if number < VOCAB_SIZES["gpt2"]}
        if not gpt2_words(ids):
            raise UserError(
                f"{path} is not GPT-2's vocabulary, so gptlab would feed this model the wrong "
                "tokens. Use transformers for it."
            )
    return "gpt2"


def _first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return files.parse_json(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a JSON object ({first_line(error)}). Fix it.") from error


def _read_weights(folder: Path, name: object) -> Weights:
    for pattern in ("model.safetensors", "model-*-of-*.safetensors"):
        paths = list(folder.glob(pattern))
        if paths:
            return {key: tensor for path in paths for key, tensor in read_tensors(path)}
    pickled = _first_file(folder, PICKLED_FILES)
    if pickled:
        try:
            saved = torch.load(pickled, "cpu", weights_only=True)
            return dict(saved.get("model_state_dict", saved))
        except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
            raise UserError(
                f"{pickled} is damaged, or holds code as well as tensors. Save the model's "
                "state_dict as model.safetensors."
            ) from error
    raise UserError(f"{name} has no weights. They belong in a file named model.safetensors.")
