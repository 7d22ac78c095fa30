"""Make copies of a model, its code and its run's records that are safe to publish."""

import ast
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gpt.config import DataConfig
from gpt.config.choice import NETWORK_KINDS, Choice, chosen
from gpt.config.loading import part_key
from gpt.config.schema import WandbConfig
from gpt.config.values import Section
from gpt.errors import UserError, first_line
from gpt.hub.code_privacy import drop_unused_entries, hide_paths
from gpt.hub_client import HUB_ID
from gpt.inference.foreign import CONFIG_FILES
from gpt.inference.loading import LoadedModel
from gpt.model.outputs import computes, record_outputs
from gpt.model.weights import assemble
from gpt.parts.binding import bind
from gpt.parts.code import Code
from gpt.parts.extract import PARTS_FILE, extract
from gpt.parts.importer import run_code
from gpt.records.identity import CodeChange
from gpt.records.local_paths import LOCAL_PATH, ROOTED, is_path, paths_in, replace_paths
from gpt.records.report import RunReport
from gpt.records.run_record import LOCAL_DATASET, LOCAL_MODEL, RunRecord

Record = TypeVar("Record", bound=RunRecord)


@dataclass(frozen=True)
class Redactor:
    """Hides the paths, accounts and private repos of one run."""

    run: RunRecord | None
    not_paths: frozenset[str] = frozenset()
    """Option values that only look like paths, such as `relu/tanh/sin`."""

    @classmethod
    def for_model(cls, loaded: LoadedModel) -> "Redactor":
        """A value is no path if the model needs it and there is no such file or folder."""
        files_read = loaded.run.code.inputs if loaded.run and loaded.run.code else {}
        doubtful = {
            text
            for text in paths_in(list(_model_options(loaded).values()))
            if not ROOTED.search(text)
            and not os.path.lexists(text)
            and not any(text in file for file in files_read)
        }
        redactor = cls(loaded.run, frozenset(doubtful))
        for text in sorted(doubtful):
            stricter = cls(loaded.run, redactor.not_paths - {text})
            try:
                stricter.model(loaded)
            except UserError as error:
                if not isinstance(error.__cause__, OSError):  # which shows that it is opened
                    continue
            redactor = stricter
        return redactor

    def option(self, value: Any) -> Any:
        return replace_paths(value, lambda text: text if text in self.not_paths else LOCAL_PATH)

    def has_path(self, option: Any) -> bool:
        return not self.not_paths.issuperset(paths_in(option))

    def is_private(self, text: str) -> bool:
        """For text in a part's code or state, where `a/b/c` may well be a metric's name."""
        if not is_path(text) or text in self.not_paths:
            return False
        option_paths = set(paths_in(part_options(self.run))) - self.not_paths
        if any(text.rstrip("/") in path or path in text for path in option_paths):
            return True
        top_folder = Path(*Path(text).parts[:2])
        return text.startswith("~") or (text.startswith("/") and os.path.lexists(top_folder))

    def parts(self, code: Code, wanted: Iterable[tuple[str, str]]) -> Code:
        """One file with the wanted parts, without paths and without unused dict entries."""
        wanted = list(wanted)
        parts = extract(code, wanted)
        if not parts.files:
            return parts
        tree = ast.parse(parts.files[PARTS_FILE])
        original = ast.unparse(tree)
        drop_unused_entries(tree)
        if ast.unparse(tree) != original:
            # Extracting again drops the definitions that only those entries used.
            return self.parts(Code.of(PARTS_FILE, ast.unparse(tree)), wanted)
        hide_paths(tree, self.is_private)
        public = ast.unparse(tree)
        return parts if public == original else Code.of(PARTS_FILE, public + "\n")

    def model(self, loaded: LoadedModel) -> LoadedModel:
        """The same model, built from its public options and code."""
        model = loaded.model
        wanted = network_parts(loaded)
        choices = self._choices(model.config)
        code = self.parts(loaded.code, wanted)
        if not choices and code == extract(loaded.code, wanted):
            return loaded
        cause = None
        try:
            config = model.config.model_copy(update=choices)
            config = bind(config, NETWORK_KINDS, run_code(code), str)
            rebuilt = assemble(config, model.seed, model.state_dict(), "the model")
            if computes(rebuilt, record_outputs(model)):
                return replace(loaded, model=rebuilt, code=code)
            problem = "it computes something else"
        except Exception as error:  # from any part
            problem = f"it fails with {type(error).__name__} ({first_line(error)})"
            cause = error
        keys = [key for key, value in _model_options(loaded).items() if self.has_path(value)]
        raise UserError(
            f"Nothing was exported, because the model needs the local path in "
            f"{', '.join(keys) or 'the code of its parts'}, and no path leaves this machine. With "
            f"{LOCAL_PATH} in its place, {problem}. Have the part keep what it reads in a "
            "parameter or a buffer and read the file only if it exists, and train again."
        ) from cause

    def record(self, record: Record) -> Record:
        """A public copy of a checkpoint's manifest or of a report."""
        data, train = record.config.data, record.config.train

        def is_public(dataset: str) -> bool:
            """A relative path can look just like a Hub id."""
            known = (*record.hub_datasets, DataConfig().dataset)
            return Path(dataset).name == dataset or dataset in known

        names = {}
        for number, name in enumerate(data.weights, 1):
            placeholder = LOCAL_DATASET if number == 1 else f"{LOCAL_DATASET}-{number}"
            names[name] = name if is_public(name) else placeholder
        tests = [name for name in data.test_sets if is_public(name)]
        parents = {
            key: LOCAL_MODEL
            for key in ("init_from", "branch_from")
            if getattr(train, key) and not _is_public_model(getattr(train, key))
        }
        public = record.model_copy()
        public.config = record.config.updated(
            data={"dataset": {names[n]: w for n, w in data.weights.items()}, "test_sets": tests},
            model=self._choices(record.config.model),
            train=self._choices(train) | parents,
            wandb=dict(WandbConfig()),
        )
        public.code_changes = [
            CodeChange(step=change.step, names=["the code"]) for change in record.code_changes
        ]
        public.hub_datasets = [name for name in record.hub_datasets if name in (*names, *tests)]
        public.test_checksums = {n: c for n, c in record.test_checksums.items() if n in tests}
        if record.code:
            options = {key: self.option(value) for key, value in record.code.options.items()}
            checksums = enumerate(record.code.inputs.values(), 1)
            inputs = {f"{LOCAL_PATH}-{number}": checksum for number, checksum in checksums}
            public.code = record.code.model_copy(update={"options": options, "inputs": inputs})
        if isinstance(public, RunReport):
            public.test_losses = {n: loss for n, loss in public.test_losses.items() if n in tests}
            public.datasets = dict(zip(names.values(), public.datasets.values()))
        return public

    def _choices(self, section: Section) -> dict[str, Choice]:
        """Replacements for the section's parts that have a path in an option."""
        return {
            key: Choice(str(value), self.option(value.options))
            for key, value in section
            if isinstance(value, Choice) and self.has_path(value.options)
        }


def network_parts(loaded: LoadedModel) -> list[tuple[str, str]]:
    return [(kind, chosen(loaded.model.config, kind)) for kind in NETWORK_KINDS]


def part_options(run: RunRecord | None) -> dict[str, Any]:
    """Each option of the run's parts, whether it is set or is at its default."""
    if run is None:
        return {}
    options = {key: value for key, value in run.config.fixed_settings().items() if part_key(key)}
    return options | (run.code.options if run.code else {})


def _model_options(loaded: LoadedModel) -> dict[str, Any]:
    """The model's own config counts too, because a model that was trained on has no run."""
    options = {k: v for k, v in part_options(loaded.run).items() if k.startswith("model.")}
    for key, choice in loaded.model.config:
        if isinstance(choice, Choice):
            options |= {f"model.{key}.{name}": value for name, value in choice.options.items()}
    return options


def _is_public_model(name: str) -> bool:
    """Whether it came from a public Hub repo. If the Hub does not answer, it counts as private."""
    from huggingface_hub import HfApi, try_to_load_from_cache

    if not HUB_ID.fullmatch(name) or Path(name).exists():
        return False
    try:
        cached = (try_to_load_from_cache(name, file) for file in CONFIG_FILES)
        is_fetched = any(isinstance(path, str) for path in cached)
        return is_fetched and not HfApi().model_info(name, token=False, timeout=10).private
    except Exception:  # the client passes on whatever its HTTP library raises
        return False
