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
EXPORT_KEY, EXPORT_FORMAT = "gptlab", 2

# What a GPT-2 config may say, where it could also describe a model that ours is not.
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
    """Its weights are under our names. The flag says whether it has a file of the user's parts."""
    path = next((folder / file for file in CONFIG_FILES if (folder / file).is_file()), None)
    if (path := path or book.config_of_checkpoint(folder)) is None:
        raise UserError(
            f"{name} has no checkpoints, config.json or model.json. Name a run folder, a "
            "checkpoint folder or a model's folder. Merge an adapter into its model first."
        )
    settings, weights = read_json(path), _read_weights(folder, name)
    if EXPORT_KEY not in settings:
        weights = {WRAPPERS.sub("", key): tensor for key, tensor in weights.items()}
    try:
        if EXPORT_KEY in settings:
            return *_from_export(settings, weights, path), bool(settings[EXPORT_KEY].get("parts"))
        if settings.get("model_type") == "gpt2":
            config, weights = _from_gpt2(settings, weights, path)
        elif book.is_book(weights):
            config, weights = _from_book(settings.get("cfg", settings), weights)
        else:
            raise UserError(
                f"{name} is a model of type {settings.get('model_type')}. gptlab reads GPT-2, the "
                "book's layout and its own exports; use transformers for this one."
            )
    except ValidationError as error:
        raise UserError(f"{path}: {complaint(error)[1]}") from error
    return Header(model=config, tokenizer=_tokenizer_of(folder, config)), weights, False


def was_trained_on(folder: Path) -> bool:
    """transformers keeps an export's record when it saves other weights in its place."""
    note, path = (
        files.peek_json(folder / "config.json").get(EXPORT_KEY),
        folder / "model.safetensors",
    )
    if not isinstance(note, dict):
        return False
    return not path.is_file() or note.get("sha256", {}).get(path.name) != files.checksum(path)


def exported_run(folder: Path) -> Manifest | None:
    run = files.peek_json(path := folder / "config.json").get(EXPORT_KEY, {}).get("run")
    if not run:
        return None
    read_stored(Config, run.get("config"), path)
    try:
        return Manifest.model_validate(run)
    except ValidationError as error:
        raise UserError(f"{path}: {EXPORT_KEY}.run.{complaint(error)[1]}") from error


def _from_export(settings: dict[str, Any], weights: Weights, path: Path) -> tuple[Header, Weights]:
    header = parse_header(settings[EXPORT_KEY], path, EXPORT_FORMAT)
    header.model = config = ModelConfig.model_validate(
        dict(header.model) | _current_settings(settings, path)
    )
    if (layout := STOCK_LAYOUTS.get(settings["model_type"])) is None:
        return header, {k.removeprefix("model."): v for k, v in weights.items()}

    # A stock class may have biases that the model lacks. They are zero unless it was trained on.
    biased = config.model_copy(update={"qkv_bias": True, "bias": True})
    weights, own = layout.read(weights, biased), empty_model(config).state_dict()
    added = {name for name in weights if name.endswith(".bias") and name not in own}
    if any(weights[name].any() for name in added):
        return header.model_copy(update={"model": biased}), with_zero_biases(weights, "blocks.")
    return header, {k: v for k, v in weights.items() if k not in added}


def _current_settings(settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """transformers keeps our record when it resizes the vocabulary or is given another setting."""
    if settings["model_type"] == "gpt2":
        _check_plain(settings, PLAIN_GPT2, path)
        return {ours: settings[theirs] for ours, theirs in SHAPE_KEYS.items() if theirs in settings}
    if settings["model_type"] not in STOCK_LAYOUTS:
        return {key: settings[key] for key in ModelConfig.model_fields if key in settings}
    settings = settings | (settings.get("rope_parameters") or settings.get("rope_scaling") or {})
    _check_plain(settings, PLAIN_LLAMA, path)
    return {ours: settings[theirs] for ours, theirs in LLAMA_KEYS.items() if theirs in settings}


def _check_plain(settings: dict[str, Any], plain: dict[str, Any], path: Path) -> None:
    for key, allowed in plain.items():
        if settings.get(key, allowed[0]) not in allowed:
            raise UserError(
                f"{path}: {key} is {settings[key]}, and gptlab has only {allowed[0]}. Use "
                "transformers for this model."
            )


def _from_gpt2(
    settings: dict[str, Any], weights: Weights, path: Path
) -> tuple[ModelConfig, Weights]:
    _check_plain(settings, PLAIN_GPT2, path)
    sizes = {ours: settings[theirs] for ours, theirs in SHAPE_KEYS.items() if theirs in settings}
    fixed: dict[str, Any] = {
        "tie_weights": True,
        "qkv_bias": True,
        "norm_type": "pytorch_layernorm",
    }
    if (hidden := settings.get("n_inner")) and hidden != 4 * (width := sizes.get("emb_dim", 768)):
        fixed["feed_forward"] = {"name": "gelu", "expansion": hidden / width}
    config = ModelConfig.model_validate(fixed | sizes)
    weights = {
        re.sub(r"^(?!transformer\.|lm_head\.)", "transformer.", key): tensor
        for key, tensor in weights.items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # causal masks
    }
    return _settle_head(config, GPT2.read(weights, _untied(config)))


def _from_book(settings: dict[str, Any], weights: Weights) -> tuple[ModelConfig, Weights]:
    config, weights = book.read_book(settings, weights)
    is_plain = (config.embedding, config.head) == ("table", "linear")
    has_both = {"token_embedding.weight", "head.weight"} <= weights.keys()
    is_tied = is_plain and (not has_both or settings.get("tie_weights") is True)
    return _settle_head(config.model_copy(update={"tie_weights": is_tied}), weights)


def _untied(config: ModelConfig) -> ModelConfig:
    return config.model_copy(update={"tie_weights": False})


def _settle_head(config: ModelConfig, weights: Weights) -> tuple[ModelConfig, Weights]:
    """A tied matrix may have been saved under either name, or under both."""
    if config.tie_weights and (head := weights.get("head.weight")) is not None:
        if not torch.equal(head, weights.setdefault("token_embedding.weight", head)):
            return _untied(config), weights
        del weights["head.weight"]
    return config, weights


def _tokenizer_of(folder: Path, config: ModelConfig) -> str:
    if config.vocab_size == VOCAB_SIZES["bytes"]:
        return "bytes"
    if path := next((folder / file for file in TOKENIZER_FILES if (folder / file).exists()), None):
        ids = read_json(path)
        ids = ids if path.name == "vocab.json" else ids.get("model", {}).get("vocab")
        if isinstance(ids, dict):  # an export's also has words for its added and spare ids
            ids = {word: number for word, number in ids.items() if number < VOCAB_SIZES["gpt2"]}
        if not gpt2_words(ids):
            raise UserError(
                f"{path} is not GPT-2's vocabulary, so gptlab would feed this model the wrong "
                "tokens. Use transformers for it."
            )
    return "gpt2"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return files.parse_json(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a JSON object ({first_line(error)}). Mend it.") from error


def _read_weights(folder: Path, name: object) -> Weights:
    for pattern in ("model.safetensors", "model-*-of-*.safetensors"):
        if paths := list(folder.glob(pattern)):
            return {key: tensor for path in paths for key, tensor in read_tensors(path)}
    for path in (folder / file for file in PICKLED_FILES if (folder / file).is_file()):
        try:
            saved = torch.load(path, "cpu", weights_only=True)
            return dict(saved.get("model_state_dict", saved))
        except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
            raise UserError(
                f"{path} is damaged, or holds code as well as tensors. Save the model's "
                "state_dict as model.safetensors."
            ) from error
    raise UserError(f"{name} has no weights. They belong in a file named model.safetensors.")
