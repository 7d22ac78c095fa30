"""Write a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any

from gpt import files
from gpt.data.tokenizer import END_OF_TEXT, byte_spellings, gpt2_file
from gpt.errors import UserError
from gpt.hub.architectures import CODE_FILE, Architecture, architectures
from gpt.hub.card import write_card
from gpt.hub.ownership import CONFIG_FILE, EXPORT_FILES, our_files, sign
from gpt.hub.privacy import Redactor, network_parts
from gpt.hub.verify import problem_in_transformers
from gpt.inference.added_tokens import ROLES, added_by_id, added_ids, end_ids, role_id, spare_word
from gpt.inference.foreign import EXPORT_FORMAT, EXPORT_KEY
from gpt.inference.loading import LoadedModel
from gpt.model.outputs import record_outputs
from gpt.model.weights import Header, save_tensors
from gpt.parts.extract import extract
from gpt.parts.trust import remember, unknown_files
from gpt.training.devices.cpu import choose_fp32_matmuls


def export(
    source: LoadedModel, out: Path, name: str, *, overwrite: bool = False, keep_paths: bool = False
) -> bool:
    """`name` is what the card calls the model. Returns whether loading it needs remote code."""
    redactor = Redactor.for_model(source)
    loaded = source if keep_paths else redactor.model(source)
    out = out.resolve()
    old_files = _check_replaceable(out, loaded, overwrite)
    parts = extract(loaded.code, network_parts(loaded))
    header = Header(
        format=EXPORT_FORMAT,
        model=loaded.model.config,
        tokenizer=loaded.tokenizer,
        seed=loaded.model.seed,
        outputs=record_outputs(loaded.model),
    )
    record = header.model_dump() | {"parts": bool(parts.files), "run": None}
    if loaded.run:  # for its test slice, its token count and its position in the data
        left_out: Any = {"code": True, "sha256": True, "config": {"imports"}}
        record["run"] = redactor.record(loaded.run).model_dump(mode="json", exclude=left_out)

    with files.new_folder(out, old_files) as folder:
        spare_ids = _write_tokenizer(folder, loaded)
        _write_json(folder / "generation_config.json", _generation_settings(loaded, spare_ids))
        architecture, settings = _write_model(folder, loaded, record)
        for file, content in parts.files.items():
            (folder / file).write_bytes(content)
        write_card(folder, source, name, architecture, redactor)
        _write_json(folder / CONFIG_FILE, sign(settings, folder))
    if not unknown_files(source.code):
        remember(parts)
    return bool(architecture.code)


def _write_model(
    folder: Path, loaded: LoadedModel, record: dict[str, Any]
) -> tuple[Architecture, dict[str, Any]]:
    """Use the first architecture that gives our logits. Returns it and config.json's settings."""
    choose_fp32_matmuls(loaded.model.config.emb_dim)  # for the comparison
    shared = {
        "bos_token_id": role_id(loaded.tokenizer, loaded.added_tokens, "bos_token"),
        "eos_token_id": role_id(loaded.tokenizer, loaded.added_tokens, "eos_token"),
        "dtype": "float32",
    }
    problem = None
    for architecture in architectures(loaded.model, loaded.code):
        save_tensors(folder / "model.safetensors", architecture.weights, {"format": "pt"})
        settings = architecture.settings | shared
        settings[EXPORT_KEY] = record | {"model": architecture.config.model_dump()}
        _write_json(folder / CONFIG_FILE, settings)
        if architecture.code:
            (folder / CODE_FILE).write_text(architecture.code, "utf-8")
        problem = problem_in_transformers(folder, loaded.model, bool(record["outputs"]))
        if not problem:
            return architecture, settings
    raise UserError(
        f"Nothing was exported, because in transformers {problem}. A part has to work from its "
        "definitions and imports alone, without reading files or changing other modules."
    )


def _check_replaceable(out: Path, loaded: LoadedModel, overwrite: bool) -> list[str]:
    """Returns the files of an earlier export, with their record first."""
    present = {path.name for path in out.glob("*") if path.is_file()}
    if present & set(EXPORT_FILES) and out == loaded.folder.resolve():
        raise UserError(f"{out} is the model itself, which would lose files. Choose another --out.")
    ours = our_files(present, out.joinpath, lambda name: files.checksum(out / name))
    files.check_only_ours(out, ours, EXPORT_FILES)
    if ours and not overwrite:
        raise UserError(f"{out} already holds an export. Choose another --out, or add --overwrite.")
    return ours or [CONFIG_FILE]


def _generation_settings(loaded: LoadedModel, spare_ids: list[int]) -> dict[str, Any]:
    added = loaded.added_tokens
    ends = end_ids(loaded.tokenizer, added)
    settings = {
        "bos_token_id": role_id(loaded.tokenizer, added, "bos_token"),
        "pad_token_id": role_id(loaded.tokenizer, added, "pad_token"),
        **added.get("generation", {}),
        "eos_token_id": ends if len(ends) > 1 else ends[0],
    }
    if spare_ids:
        settings["suppress_tokens"] = [*settings.get("suppress_tokens", []), *spare_ids]
    return settings


def _write_tokenizer(folder: Path, loaded: LoadedModel) -> list[int]:
    """Both tokenizers are byte-level BPE; `bytes` has no merges. Returns the spare ids."""
    from tokenizers import AddedToken, ByteLevelBPETokenizer, Tokenizer, models

    added = loaded.added_tokens
    ids = {word: i for i, word in enumerate([*byte_spellings(), END_OF_TEXT])}
    merges: list[tuple[str, str]] = []
    if loaded.tokenizer == "gpt2":
        paths = [str(gpt2_file(name)) for name in ("vocab.json", "merges.txt")]
        ids, merges = models.BPE.read_file(*paths)
    tokens = added_by_id(loaded.tokenizer, added)
    spare = [n for n in range(len(ids), loaded.model.config.vocab_size) if n not in tokens]
    # With a word for every id, a token that is added later gets a new id, which is not suppressed.
    ids |= added_ids(loaded.tokenizer, added) | {spare_word(number): number for number in spare}
    adds_space = added.get("settings", {}).get("add_prefix_space", False)
    tokenizer = ByteLevelBPETokenizer(ids, merges, add_prefix_space=adds_space)
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.add_tokens([AddedToken(**token) for token in tokens.values()])
    whole = json.loads(tokenizer.to_str())
    whole["post_processor"] = added.get("post_processor", whole["post_processor"])
    try:
        Tokenizer.from_str(json.dumps(whole)).save(str(folder / "tokenizer.json"))
        tokenizer.save_model(str(folder))
    except Exception as error:  # tokenizers raises a plain Exception, even on a full disk
        raise OSError(str(error)) from error
    settings = {
        "tokenizer_class": "GPT2Tokenizer",
        "model_max_length": loaded.model.config.context_length,
    }
    roles = dict.fromkeys(ROLES, END_OF_TEXT) | added.get("settings", {})
    _write_json(folder / "tokenizer_config.json", settings | roles)
    return spare


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
