"""From settings to all that a run needs but its data: bound parts, code and starting weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gpt.config import Config, ModelConfig, TrainConfig
from gpt.config.choice import NETWORK_KINDS, PART_KEYS, Choice, chosen
from gpt.config.loading import Setting, build_config, names_a_part, part_key
from gpt.config.origin import came_with_a_model
from gpt.data.dataset import TokenData, check_held_out, check_ids, open_dataset
from gpt.errors import UserError
from gpt.inference.added_tokens import count_added_ids
from gpt.inference.loading import LoadedModel, load_model
from gpt.model.build import build_model, nudge
from gpt.model.registry import factory_of, live_parts
from gpt.model.transformer import GPT
from gpt.model.weights import assemble
from gpt.optim import (
    adamw,  # noqa: F401 (they register)
    muon,  # noqa: F401 (they register)
)
from gpt.optim.schedule import Schedule
from gpt.parts.binding import Blame, bind, shipped_parts
from gpt.parts.code import Code, read_code
from gpt.parts.extract import extract
from gpt.parts.importer import run_code
from gpt.parts.notebook import write_down
from gpt.parts.trust import check_trusted, unknown_files
from gpt.records.code_folder import CODE_FOLDER
from gpt.records.lineage import Start
from gpt.records.run_record import LOCAL_MODEL
from gpt.training.branching import inherited_settings, with_parents_warmup
from gpt.training.code_identity import own_kinds
from gpt.training.parents import Checkpoint, Parent, checkpoint_as_ancestor, model_as_ancestor

# These describe how a model is trained, and not what its weights compute.
NOT_INHERITED = {"drop_rate", "init", "zero_init"}
INHERITED_FILE = "inherited_parts.py"


@dataclass(frozen=True)
class RunSpec:
    config: Config
    """With its parts bound, and its imports as they are in the run folder."""
    code: Code
    ancestor: Parent | None
    load: Callable[[str], LoadedModel]

    @property
    def start(self) -> Start | None:
        return self.ancestor.start if self.ancestor else None

    @property
    def trunk(self) -> Checkpoint | None:
        """Where a branch begins, until it has a checkpoint of its own."""
        return self.ancestor.checkpoint if self.ancestor else None

    def open_data(self, datasets: Path) -> TokenData:
        visits = self.start.visits if self.start else {}
        return open_dataset(self.config, datasets, Schedule.of(self.config).tokens, visits)

    def check_data(self, data: TokenData) -> None:
        """For a new run. One that has begun is allowed to finish."""
        tokenizer = self.config.data.tokenizer
        added = count_added_ids(tokenizer, self.start.added_tokens if self.start else {})
        tests = [test.file for test in (data.test, *data.test_sets.values()) if test]
        for file in [*data.train, *tests]:
            check_ids(file, tokenizer, added)
        check_held_out(data)

    def initial_model(self) -> GPT:
        config = self.config
        name, seed = config.train.init_from, config.train.seed
        model = (
            _pretrained(config, self.load(name), name) if name else build_model(config.model, seed)
        )
        return nudge(model, seed) if config.train.nudge else model


@dataclass
class Resolver:
    """Makes recipes. It reads each file and model once, so that a study's arms get the same."""

    trust_code: bool = False
    _codes: dict[tuple[str, ...], Code] = field(default_factory=dict)
    _models: dict[str, LoadedModel] = field(default_factory=dict)
    _ancestors: dict[tuple[str, bool], Parent] = field(default_factory=dict)

    def resolve(self, settings: list[Setting], own: Parent | None = None) -> RunSpec:
        """`own` is what a run that has begun remembers of its parent."""
        config, code, ancestor = build_config(settings), self.imported(settings), None
        if config.train.parent:
            ancestor = self._remembered(config.train, own) if own else self._ancestor(config.train)
        trunk = ancestor.config if ancestor and config.train.branch_from else None
        if ancestor and trunk:
            settings = [*inherited_settings(trunk, ancestor.name), *settings]
            config = build_config(settings)
            has_live_parts = any((k, str(c)) in live_parts() for k, c in config.choices.items())
            if not code.files and not has_live_parts:
                if not self.trust_code:
                    check_trusted(ancestor.code, ancestor.name)
                code = ancestor.code
        elif ancestor:
            config = _inherit_settings(config, settings, ancestor.model)
        if ancestor:
            code = _inherit_parts(config, code, ancestor.code, self.trust_code)

        def blame(key: str) -> str:
            origins = [s.origin for s in settings if s.key.removesuffix(".name") == key]
            return origins[-1] if origins else "The config"

        config = bind_config(config, code, blame)
        config = with_parents_warmup(config, trunk) if trunk else config
        config, code = _with_notebook_parts(config, code, blame)
        imports = tuple(f"{CODE_FOLDER}/{file}" for file in code.imports)
        return RunSpec(config.model_copy(update={"imports": imports}), code, ancestor, self.load)

    def imported(self, settings: list[Setting]) -> Code:
        imports = [setting for setting in settings if setting.key == "imports"]
        if (paths := tuple(setting.value for setting in imports)) not in self._codes:
            code = Code()
            for _, path, origin in imports:
                code |= (own := read_code([Path(path)], origin))
                if not self.trust_code and came_with_a_model(Path(origin)):
                    check_trusted(own, origin)
            self._codes[paths] = code
        return self._codes[paths]

    def load(self, name: str) -> LoadedModel:
        if name not in self._models:
            self._models[name] = load_model(name, trust_code=self.trust_code)
        return self._models[name]

    def _ancestor(self, config: TrainConfig) -> Parent:
        name, is_branch = config.parent or "", bool(config.branch_from)
        if (key := (name, is_branch)) not in self._ancestors:
            self._ancestors[key] = (
                checkpoint_as_ancestor(name)
                if is_branch
                else model_as_ancestor(name, self.load(name))
            )
        return self._ancestors[key]

    def _remembered(self, config: TrainConfig, own: Parent) -> Parent:
        """The parent may be gone by now. While it is there, its weights have to be the same."""
        if not own.start:
            return own
        try:
            found = self._ancestor(config).start
        except UserError:
            names = (own.name, own.start.checkpoint_in(own.name))
            if own.name == LOCAL_MODEL or config.parent in names:
                return own
            raise
        return own if found and found.sha256 == own.start.sha256 else own._replace(start=found)


def _inherit_settings(config: Config, settings: list[Setting], source: ModelConfig) -> Config:
    """The model's keys that the user left out, and the options of each part that stays."""
    own = config.model.model_fields_set | NOT_INHERITED
    changes = {key: value for key, value in source if key not in own}
    named = {part_key(setting.key) for setting in settings if names_a_part(setting)}
    for kind in NETWORK_KINDS:
        ours, theirs, key = chosen(config.model, kind), chosen(source, kind), PART_KEYS[kind]
        if key not in named or str(ours) == theirs:
            changes[key.removeprefix("model.")] = Choice(theirs, theirs.options | ours.options)
    return config.updated(model=changes)


def _inherit_parts(config: Config, code: Code, source: Code, is_trusted: bool) -> Code:
    """Those that the user does not import."""
    named = [(kind, str(chosen(config.model, kind))) for kind in NETWORK_KINDS]
    missing = [key for key in named if key not in run_code(code) | live_parts()]
    if not missing or not source.files:
        return code
    if not is_trusted and not shipped_parts().keys() >= set(missing):
        check_trusted(source, "The run")
    if is_trusted or not unknown_files(source):
        code |= extract(source, missing, INHERITED_FILE)
    return code


def bind_config(config: Config, code: Code, blame: Blame = str) -> Config:
    sections = {}
    for name in ("model", "train"):
        kinds = [kind for kind, key in PART_KEYS.items() if key.startswith(name)]
        sections[name] = bind(getattr(config, name), kinds, run_code(code), blame)
    return config.model_copy(update=sections)


def _with_notebook_parts(config: Config, code: Code, blame: Blame) -> tuple[Config, Code]:
    """Copy the parts that no file defines. The run uses the copy, so it keeps exactly what ran."""
    keys = {(kind, str(config.choices[kind])): config.choices[kind] for kind in own_kinds(config)}
    live = {key: factory_of(key[0], c) for key, c in keys.items() if key not in run_code(code)}
    if not live:
        return config, code
    code |= write_down(live, taken=code.files)
    return bind_config(config, code, blame), code


def _pretrained(config: Config, source: LoadedModel, name: str) -> GPT:
    for key, ours, theirs in [
        ("data.tokenizer", config.data.tokenizer, source.tokenizer),
        ("model.n_heads", config.model.n_heads, source.model.config.n_heads),
    ]:
        if ours != theirs:
            raise UserError(f"{key} is {ours}, but that of {name} is {theirs}. Set it to {theirs}.")
    weights = source.model.state_dict()
    if source.model.config.positions == "learned" and "position_embedding.weight" in weights:
        table = weights["position_embedding.weight"]
        weights["position_embedding.weight"] = table[: config.model.context_length]
    return assemble(config.model, source.model.seed, weights, name)
