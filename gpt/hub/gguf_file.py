"""Write a model as a GGUF file, for llama.cpp and Ollama."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch

from gpt import files
from gpt.config import ModelConfig
from gpt.data.tokenizer import END_OF_TEXT, byte_spellings, gpt2_file
from gpt.errors import UserError
from gpt.hub import llama_cpp
from gpt.hub.architectures import hidden_width, simplified, with_all_heads
from gpt.hub.llama_cpp import Family
from gpt.inference.added_tokens import added_by_id, end_ids, framing, role_id, spare_word
from gpt.inference.loading import LoadedModel
from gpt.model.layouts import Weights, with_zero_biases
from gpt.model.outputs import computes, record_outputs

MARK = "gptlab.format"
UNQUANTISED = b"general.file_type" + struct.pack("<II", gguf.GGUFValueType.UINT32, 0)
# llama.cpp insists on a merge. No byte is spelt with this letter, so this one never applies.
IDLE_MERGE = "Ȁ Ȁ"


def export_gguf(loaded: LoadedModel, path: Path, *, overwrite: bool = False) -> None:
    _check_replaceable(path, overwrite)
    config, weights = simplified(loaded.model)
    family = llama_cpp.family_of(config)
    if family.name == "gpt2":
        config, weights = with_all_heads(config, weights)
    if family.needs_biases:
        weights = with_zero_biases(weights, ".attention.", ".feed_forward.")
    tensors = llama_cpp.LAYOUT.write(weights)
    tensors.setdefault("output.weight", tensors["token_embd.weight"])
    outputs = record_outputs(loaded.model, lambda ids: llama_cpp.logits(tensors, config, ids))
    if not outputs or not computes(loaded.model, outputs):
        raise UserError(
            f"As llama.cpp's {family.name}, the model would not give its own logits, perhaps after "
            "an edit to gptlab's layers. Export it without --gguf, for transformers."
        )

    partial = files.scratch(path, "partial")
    writer = gguf.GGUFWriter(partial, family.name)
    writer.add_uint32(MARK, 1)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_name(path.stem)
    _add_sizes(writer, config, hidden_width(weights))
    token_count = _add_tokenizer(writer, loaded)
    _add_settings(writer, loaded)
    for name in ("token_embd.weight", "output.weight"):  # drop the spare ids' rows
        tensors[name] = tensors[name][:token_count]
    for name, tensor in _arranged(tensors, config, family).items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            files.publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _check_replaceable(path: Path, overwrite: bool) -> None:
    head = files.head(path)
    if os.path.lexists(path) and not (MARK.encode() in head and UNQUANTISED in head):
        files.refuse_foreign([path], "choose another --out")
    if head and not overwrite:
        raise UserError(f"{path} is an earlier export. Choose another --out, or add --overwrite.")


def _add_sizes(writer: gguf.GGUFWriter, config: ModelConfig, hidden: int) -> None:
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.emb_dim)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(config.n_layers)
    writer.add_head_count(config.n_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_eps(config.norm_eps)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    if config.positions == "rotary":
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rotary_base)


def _add_tokenizer(writer: gguf.GGUFWriter, loaded: LoadedModel) -> int:
    """Returns its number of tokens."""
    tokenizer = loaded.text_tokenizer()
    spellings = byte_spellings()
    kinds = gguf.TokenType
    if loaded.model.config.vocab_size <= tokenizer.end_of_text:
        raise UserError("The model lacks some of its tokenizer's ids. Export it without --gguf.")
    plain = tokenizer.symbols[: tokenizer.end_of_text]
    words = {"".join(spellings[byte] for byte in symbol): kinds.NORMAL for symbol in plain}
    tokens = [*words.items(), (END_OF_TEXT, kinds.CONTROL)]
    tokens += [(spare_word(n), kinds.UNUSED) for n in range(len(tokens), len(tokenizer.symbols))]
    for number, token in added_by_id(tokenizer.name, loaded.added_tokens).items():
        kind = kinds.CONTROL if token.get("special") else kinds.USER_DEFINED
        tokens[number] = (token["content"], kind)
    merges = [IDLE_MERGE]
    if tokenizer.name == "gpt2":
        merges = gpt2_file("merges.txt").read_text("utf-8").splitlines()[1:]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([word for word, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges(merges)
    return len(tokens)


def _add_settings(writer: gguf.GGUFWriter, loaded: LoadedModel) -> None:
    """Add the special tokens, the chat template and the sampling settings."""
    name, added = loaded.tokenizer, loaded.added_tokens
    settings, generation = added.get("settings", {}), added.get("generation", {})
    bos, eos = (settings.get(role, END_OF_TEXT) for role in ("bos_token", "eos_token"))
    frame = framing(added.get("post_processor"))
    before, after = frame[: frame.index(None)], frame[frame.index(None) + 1 :]
    if settings.get("add_prefix_space") or before not in ([], [bos]) or after not in ([], [eos]):
        raise UserError(
            "This model's tokenizer adds a space or other tokens to a text, and llama.cpp can add "
            "only its bos_token and eos_token. Export it without --gguf, for transformers."
        )
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    writer.add_bos_token_id(role_id(name, added, "bos_token"))
    writer.add_unk_token_id(role_id(name, added, "unk_token"))
    writer.add_pad_token_id(role_id(name, added, "pad_token"))
    ends = dict.fromkeys([role_id(name, added, "eos_token"), *end_ids(name, added)])
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if len(ends) > len(adders):
        raise UserError(
            f"This model stops at {len(ends)} tokens, and a GGUF file can name {len(adders)}. "
            "Shorten eos_token_id in its generation_config.json, or export it without --gguf."
        )
    for add_end, number in zip(adders, ends):
        add_end(number)
    if "chat_template" in settings:
        writer.add_chat_template(settings["chat_template"])
    sampling: dict[str, Callable[[Any], None]] = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    for key, add in sampling.items():
        if key in generation:
            add(generation[key])


def _arranged(tensors: Weights, config: ModelConfig, family: Family) -> Weights:
    """Stack, split and reorder the matrices as this family expects them."""
    arranged = {}
    for name, tensor in tensors.items():
        layer = name.split(".")[-2]
        if family.name == "gpt2" and layer in ("attn_q", "attn_k", "attn_v"):
            parts = [tensors[name.replace(layer, f"attn_{part}")] for part in "qkv"]
            arranged[name.replace(layer, "attn_qkv")] = torch.cat(parts)
        elif family.interleaves and layer in ("attn_q", "attn_k"):
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            arranged[name] = halves.transpose(1, 2).flatten(0, 2)
        elif config.feed_forward == "swiglu" and layer == "ffn_up":
            arranged[name.replace(layer, "ffn_gate")], arranged[name] = tensor.chunk(2)
        else:
            arranged[name] = tensor
    return arranged
