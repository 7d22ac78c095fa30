"""Write a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any

from gpt import files
from gpt.config.choice import NETWORK_KINDS, chosen
from gpt.data.tokenizer import END_OF_TEXT, byte_spellings, gpt2_file
from gpt.errors import UserError
from gpt.hub.architectures import CODE_FILE, Architecture, architectures
from gpt.hub.card import write_card
from gpt.hub.ownership import CONFIG_FILE, EXPORT_FILES, our_files, sign
from gpt.hub.privacy import public_model, without_private
from gpt.hub.verify import fault_in_transformers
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
    loaded = source if keep_paths else public_model(source)
    out = out.resolve()
    old = _check_replaceable(out, loaded, overwrite)
    model, config = loaded.model, loaded.model.config
    parts = extract(loaded.code, ((kind, chosen(config, kind)) for kind in NETWORK_KINDS))
    header = Header(
        format=EXPORT_FORMAT,
        model=config,
        tokenizer=loaded.tokenizer,
        seed=model.seed,
        outputs=record_outputs(model),
    )
    with files.new_folder(out, old) as folder:
        generation = _generation_settings(loaded, spare=_write_tokenizer(folder, loaded))
        _write_json(folder / "generation_config.json", generation)
        special = {
            f"{role}_id": role_id(loaded.tokenizer, loaded.added_tokens, role)
            for role in ("bos_token", "eos_token")
        }

        note = header.model_dump() | {"parts": bool(parts.files), "run": _public_run(loaded)}
        form, settings = _write_model(folder, loaded, special | {"dtype": "float32"}, note)
        for file, content in parts.files.items():
            (folder / file).write_bytes(content)
        write_card(folder, source, name, form.config, remote_code=bool(form.code))
        _write_json(folder / CONFIG_FILE, sign(settings, folder))
    if not unknown_files(source.code):
        remember(parts)
    return bool(form.code)


def _public_run(loaded: LoadedModel) -> dict[str, Any] | None:
    """For its test slice, its tokens and its place in the data."""
    left_out: Any = {"code": True, "sha256": True, "config": {"imports"}}
    run = loaded.run
    return without_private(run).model_dump(mode="json", exclude=left_out) if run else None


def _write_model(
    folder: Path, loaded: LoadedModel, shared: dict[str, Any], note: dict[str, Any]
) -> tuple[Architecture, dict[str, Any]]:
    """In the first form in which transformers computes what we do."""
    choose_fp32_matmuls(loaded.model.config.emb_dim)  # for the comparison
    fault = None
    for form in architectures(loaded.model, loaded.code):
        save_tensors(folder / "model.safetensors", form.weights, {"format": "pt"})
        settings = form.settings | shared | {EXPORT_KEY: note | {"model": form.config.model_dump()}}
        _write_json(folder / CONFIG_FILE, settings)
        if form.code:
            (folder / CODE_FILE).write_text(form.code, "utf-8")
        if not (fault := fault_in_transformers(folder, loaded.model, bool(note["outputs"]))):
            return form, settings
    raise UserError(
        f"Nothing was exported, because in transformers {fault}. A part has to work from its "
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


def _generation_settings(loaded: LoadedModel, spare: list[int]) -> dict[str, Any]:
    added, roles = loaded.added_tokens, ("bos_token", "pad_token")
    settings = {f"{role}_id": role_id(loaded.tokenizer, added, role) for role in roles}
    ends = end_ids(loaded.tokenizer, added)
    own = added.get("generation", {}) | {"eos_token_id": ends if len(ends) > 1 else ends[0]}
    suppressed = [*own.get("suppress_tokens", []), *spare]
    return settings | own | ({"suppress_tokens": suppressed} if suppressed else {})


def _write_tokenizer(folder: Path, loaded: LoadedModel) -> list[int]:
    """Both tokenizers are byte-level BPE; `bytes` has no merges. Returns the spare ids."""
    from tokenizers import AddedToken, ByteLevelBPETokenizer, Tokenizer, models

    added = loaded.added_tokens
    ids = {word: i for i, word in enumerate([*byte_spellings(), END_OF_TEXT])}
    merges: list[tuple[str, str]] = []
    if loaded.tokenizer == "gpt2":
        ids, merges = models.BPE.read_file(*map(str, map(gpt2_file, ("vocab.json", "merges.txt"))))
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
    except Exception as error:  # which is all that this library raises, on a full disk too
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
