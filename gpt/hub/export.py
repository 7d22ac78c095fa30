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
from gpt.inference.added_tokens import ROLES, role_id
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
        words = _write_tokenizer(folder, loaded)
        ids = {f"{r}_id": role_id(loaded.tokenizer, loaded.added_tokens, r) for r in ROLES}
        special = {key: ids[key] for key in ("bos_token_id", "eos_token_id")}
        generation: dict[str, object] = {**special, "pad_token_id": ids["pad_token_id"]}
        if padding := list(range(words, config.vocab_size)):  # these stand for no text
            generation["suppress_tokens"] = padding
        _write_json(folder / "generation_config.json", generation)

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


def _write_tokenizer(folder: Path, loaded: LoadedModel) -> int:
    """Both tokenizers are byte-level BPE; `bytes` has no merges. Returns its number of tokens."""
    from tokenizers import AddedToken, ByteLevelBPETokenizer

    added, size = loaded.added_tokens, len(loaded.text_tokenizer().symbols)
    if loaded.tokenizer == "gpt2":
        tokenizer = ByteLevelBPETokenizer(
            *(str(gpt2_file(f)) for f in ("vocab.json", "merges.txt"))
        )
    else:
        ids = {word: i for i, word in enumerate([*byte_spellings(), END_OF_TEXT])}
        tokenizer = ByteLevelBPETokenizer(ids, [])
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.add_tokens([AddedToken(**token) for token in added.get("tokens", [])])
    try:
        tokenizer.save(str(folder / "tokenizer.json"))
        tokenizer.save_model(str(folder))
    except Exception as error:  # which is all that this library raises, on a full disk too
        raise OSError(str(error)) from error
    settings = {
        "tokenizer_class": "GPT2Tokenizer",
        "model_max_length": loaded.model.config.context_length,
    }
    roles = dict.fromkeys(ROLES, END_OF_TEXT) | added.get("settings", {})
    _write_json(folder / "tokenizer_config.json", settings | roles)
    return size


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
