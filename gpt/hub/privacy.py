"""What of a run's records may leave the machine."""

import ast
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from gpt.config import DataConfig
from gpt.config.choice import NETWORK_KINDS, Choice, chosen
from gpt.config.loading import part_key
from gpt.config.schema import WandbConfig
from gpt.config.values import Section
from gpt.errors import UserError, first_line
from gpt.hub_client import HUB_ID
from gpt.inference.foreign import CONFIG_FILES
from gpt.inference.loading import LoadedModel
from gpt.model.outputs import computes, record_outputs
from gpt.model.weights import assemble
from gpt.parts.binding import bind
from gpt.parts.code import Code
from gpt.parts.extract import extract
from gpt.parts.importer import run_code
from gpt.records.identity import CodeChange
from gpt.records.local_paths import LOCAL_PATH, is_path, paths_in, replace_paths
from gpt.records.report import RunReport
from gpt.records.run_record import LOCAL_DATASET, LOCAL_MODEL, RunRecord

Record = TypeVar("Record", bound=RunRecord)


def without_private(record: Record) -> Record:
    """A copy without paths, accounts or private repos. A path can look just like a Hub id."""
    data, train = record.config.data, record.config.train
    parents = {"init_from": train.init_from, "branch_from": train.branch_from}
    private_parents = [key for key, name in parents.items() if name and not _is_public_model(name)]

    def is_public(name: str) -> bool:
        return Path(name).name == name or name in (*record.hub_datasets, DataConfig().dataset)

    names = {
        name: name if is_public(name) else LOCAL_DATASET + (f"-{number}" if number > 1 else "")
        for number, name in enumerate(data.weights, 1)
    }
    tests = list(filter(is_public, data.test_sets))
    config = record.config.updated(
        data={"dataset": {names[n]: w for n, w in data.weights.items()}, "test_sets": tests},
        model=_public_choices(record.config.model),
        train=_public_choices(train) | dict.fromkeys(private_parents, LOCAL_MODEL),
        wandb=dict(WandbConfig()),
    )
    changes = {
        "config": config,
        "code_changes": [CodeChange(step=c.step, names=["the code"]) for c in record.code_changes],
        "hub_datasets": [name for name in record.hub_datasets if name in (*names, *tests)],
        "test_checksums": {n: c for n, c in record.test_checksums.items() if n in tests},
    }
    if record.code:
        options = {key: _hidden(value) for key, value in record.code.options.items()}
        checksums = enumerate(record.code.inputs.values(), 1)
        inputs = {f"{LOCAL_PATH}-{number}": checksum for number, checksum in checksums}
        changes["code"] = record.code.model_copy(update={"options": options, "inputs": inputs})
    if isinstance(record, RunReport):
        changes["test_losses"] = {n: loss for n, loss in record.test_losses.items() if n in tests}
        changes["datasets"] = {
            names[name]: drawn for name, drawn in zip(names, record.datasets.values())
        }
    return record.model_copy(update=changes)


def part_options(run: RunRecord | None) -> dict[str, Any]:
    """Each option of the run's parts, whether it is set or is at its default."""
    if run is None:
        return {}
    options = {key: value for key, value in run.config.fixed_settings().items() if part_key(key)}
    return options | (run.code.options if run.code else {})


def public_text(text: str, run: RunRecord | None) -> str:
    """For text in a part's code or state, where a slash is as likely to be in a metric's name."""
    if not is_path(text):
        return text
    known = paths_in(part_options(run))
    is_of_an_option = any(text.rstrip("/") in path or path in text for path in known)
    top_folder = Path(*Path(text).parts[:2])
    is_absolute = text.startswith("~") or (text.startswith("/") and os.path.lexists(top_folder))
    return LOCAL_PATH if is_of_an_option or is_absolute else text


def public_code(parts: Code, run: RunRecord | None) -> Code:
    """Extracted parts, without the paths that their defaults and constants spell out."""
    files = dict(parts.files)
    for name, source in parts.files.items():
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = public_text(node.value, run)
        if ast.dump(tree) != ast.dump(ast.parse(source)):
            files[name] = ast.unparse(tree).encode() + b"\n"
    return replace(parts, files=files)


def public_model(loaded: LoadedModel) -> LoadedModel:
    """The same model, built without any path in its options or in its parts' code."""
    model, config = loaded.model, loaded.model.config
    parts = extract(loaded.code, ((kind, chosen(config, kind)) for kind in NETWORK_KINDS))
    code, choices = public_code(parts, loaded.run), _public_choices(config)
    if code == parts and not choices:
        return loaded
    try:
        config = bind(config.model_copy(update=choices), NETWORK_KINDS, run_code(code), str)
        twin = assemble(config, model.seed, model.state_dict(), "the model")
        if computes(twin, record_outputs(model)):
            return replace(loaded, model=twin, code=code)
        fault = "it computes something else"
    except Exception as error:  # from any part
        fault = f"it fails with {type(error).__name__} ({first_line(error)})"
    options = part_options(loaded.run)
    keys = [key for key in options if key.startswith("model.") and paths_in(options[key])]
    raise UserError(
        f"Nothing was exported, because the model needs the local path in "
        f"{', '.join(keys) or 'the code of its parts'}, and no path leaves this machine. With "
        f"{LOCAL_PATH} in its place, {fault}. Have the part keep what it reads in a parameter or "
        "a buffer and read the file only if it exists, and train again."
    )


def _hidden(value: Any) -> Any:
    return replace_paths(value, lambda path: LOCAL_PATH)


def _public_choices(section: Section) -> dict[str, Choice]:
    """For those of its parts that have a path in an option."""
    return {
        key: Choice(str(value), _hidden(value.options))
        for key, value in section
        if isinstance(value, Choice) and paths_in(value.options)
    }


def _is_public_model(name: str) -> bool:
    """It was fetched from the Hub, where anybody can see it. Without an answer, it is private."""
    from huggingface_hub import HfApi, try_to_load_from_cache

    if not HUB_ID.fullmatch(name) or Path(name).exists():
        return False
    try:
        cached = (try_to_load_from_cache(name, file) for file in CONFIG_FILES)
        is_fetched = any(isinstance(path, str) for path in cached)
        return is_fetched and not HfApi().model_info(name, token=False, timeout=10).private
    except Exception:  # the client passes on whatever its HTTP library raises
        return False
