"""From what the user typed to what will run.

A `Config` is the settings as they were typed. `resolve` adds all that they refer to: the classes
of the parts that they name, the user's code, and the model that the run starts from. The result
is a `RunSpec`, which never changes afterwards.
"""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gpt.config import Config, TrainConfig
from gpt.config.choice import PART_KEYS
from gpt.config.loading import Setting, build_config
from gpt.config.origin import came_with_a_model
from gpt.data.dataset import TokenData, check_held_out, check_ids, open_dataset
from gpt.errors import UserError
from gpt.inference.added_tokens import count_added_ids
from gpt.inference.loading import LoadedModel, load_model
from gpt.model import objective  # noqa: F401 (it registers the loss)
from gpt.model.build import build_model, nudge
from gpt.model.registry import factory_of, is_ours
from gpt.model.transformer import GPT
from gpt.optim import adamw, muon  # noqa: F401 (they register)
from gpt.optim.schedule import Schedule
from gpt.parts.binding import Blame, bind
from gpt.parts.code import Code, read_code
from gpt.parts.importer import run_code
from gpt.parts.notebook import write_down
from gpt.parts.trust import check_trusted
from gpt.records.code_folder import CODE_FOLDER
from gpt.records.lineage import Start
from gpt.records.run_record import LOCAL_MODEL
from gpt.training import parents
from gpt.training.parents import Checkpoint, Parent


@dataclass
class Loader:
    """Reads each file and model once, so that a study's arms all get the same."""

    trust_code: bool = False
    _codes: dict[tuple[str, ...], Code] = field(default_factory=dict)
    _models: dict[str, LoadedModel] = field(default_factory=dict)
    _parents: dict[tuple[str, bool], Parent] = field(default_factory=dict)

    def code(self, settings: list[Setting]) -> Code:
        """The files under `imports`. Those that came with a model need the user's trust."""
        imports = [setting for setting in settings if setting.key == "imports"]
        paths = tuple(setting.value for setting in imports)
        if paths not in self._codes:
            all_code = Code()
            for _, path, origin in imports:
                code = read_code([Path(path)], origin)
                if not self.trust_code and came_with_a_model(Path(origin)):
                    check_trusted(code, origin)
                all_code |= code
            self._codes[paths] = all_code
        return self._codes[paths]

    def model(self, name: str) -> LoadedModel:
        if name not in self._models:
            self._models[name] = load_model(name, trust_code=self.trust_code)
        return self._models[name]

    def parent(self, config: TrainConfig) -> Parent:
        """What `train.branch_from` or `train.init_from` names."""
        name, is_branch = config.parent or "", bool(config.branch_from)
        if (name, is_branch) not in self._parents:
            if is_branch:
                self._parents[name, is_branch] = parents.from_checkpoint(name)
            else:
                self._parents[name, is_branch] = parents.from_model(name, self.model(name))
        return self._parents[name, is_branch]


@dataclass(frozen=True)
class RunSpec:
    config: Config
    """Each part that it names is bound to its class."""
    code: Code = field(default_factory=Code)
    """The user's Python files."""
    parent: Parent | None = None
    """The model or the checkpoint that the run starts from, if any."""
    loader: Loader = field(default_factory=Loader)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.of(self.config)

    @property
    def start(self) -> Start | None:
        """What the run's records say about its parent."""
        return self.parent.start if self.parent else None

    @property
    def branch_point(self) -> Checkpoint | None:
        """Where a branch begins, until it has a checkpoint of its own."""
        return self.parent.checkpoint if self.parent else None

    def open_data(self, datasets: Path) -> TokenData:
        """Downloads the dataset if it is not there yet."""
        already_read = self.start.visits if self.start else {}
        return open_dataset(self.config, datasets, self.schedule.tokens, already_read)

    def check_data(self, data: TokenData) -> None:
        """These checks are for a new run, and are skipped on a resume."""
        tokenizer = self.config.data.tokenizer
        added = count_added_ids(tokenizer, self.start.added_tokens if self.start else {})
        tests = [test.file for test in (data.test, *data.test_sets.values()) if test]
        for file in [*data.train, *tests]:
            check_ids(file, tokenizer, added)
        check_held_out(data)

    def initial_model(self) -> GPT:
        train = self.config.train
        if train.init_from:
            model = parents.with_weights_of(self.loader.model(train.init_from), self.config)
        else:
            model = build_model(self.config.model, train.seed)
        return nudge(model, train.seed) if train.nudge else model


def resolve(
    settings: list[Setting], loader: Loader | None = None, remembered: Parent | None = None
) -> RunSpec:
    """`remembered` is what a run that has already begun has recorded of its parent."""
    loader = loader or Loader()
    config = build_config(settings)
    code = loader.code(settings)

    # A run takes from its parent the settings and the parts that the user leaves out.
    parent = _find_parent(config.train, loader, remembered)
    branched_config = parent.config if parent and config.train.branch_from else None
    if parent and branched_config:
        settings = [*parents.branch_settings(branched_config, parent.name), *settings]
        config = build_config(settings)
        code = parents.branch_code(config, code, parent, loader.trust_code)
    elif parent:
        config = parents.inherit_model_settings(config, settings, parent.model)
    if parent:
        code = parents.inherit_parts(config, code, parent.code, loader.trust_code)

    def blame(key: str) -> str:
        """The file or the option that set a key, for an error message."""
        origins = [s.origin for s in settings if s.key.removesuffix(".name") == key]
        return origins[-1] if origins else "The config"

    config = bind_parts(config, code, blame)
    if branched_config:
        config = parents.keep_warmup(config, branched_config)

    # `run_code` imports the user's files, and returns the parts that they register.
    # Parts from a notebook are copied into a file. The run uses the copy, and so keeps what ran.
    notebook_parts = {
        (kind, str(config.choices[kind])): factory_of(kind, config.choices[kind])
        for kind in own_kinds(config)
        if (kind, str(config.choices[kind])) not in run_code(code)
    }
    if notebook_parts:
        code |= write_down(notebook_parts, taken=code.files)
        config = bind_parts(config, code, blame)

    imports = tuple(f"{CODE_FOLDER}/{file}" for file in code.imports)  # as in the run folder
    return RunSpec(config.model_copy(update={"imports": imports}), code, parent, loader)


def bind_parts(config: Config, code: Code, blame: Blame = str) -> Config:
    """Find the class of each part that the config names, and check the part's options."""
    sections = {}
    for name in ("model", "train"):
        kinds = [kind for kind, key in PART_KEYS.items() if key.startswith(name)]
        sections[name] = bind(getattr(config, name), kinds, run_code(code), blame)
    return config.model_copy(update=sections)


def own_kinds(config: Config) -> list[str]:
    """The kinds of part for which a bound config has one of the user's."""
    return [kind for kind, choice in config.choices.items() if not is_ours(kind, choice)]


def _find_parent(config: TrainConfig, loader: Loader, remembered: Parent | None) -> Parent | None:
    """A run that has begun no longer needs its parent. But one that is there must be the same."""
    if not config.parent:
        return None
    if not remembered:
        return loader.parent(config)
    if not remembered.start:  # format 1 did not record it
        return remembered
    try:
        start = loader.parent(config).start
    except UserError:
        recorded_names = (remembered.name, remembered.start.checkpoint_in(remembered.name))
        if remembered.name == LOCAL_MODEL or config.parent in recorded_names:
            return remembered
        raise
    if start and start.sha256 == remembered.start.sha256:
        return remembered
    return remembered._replace(start=start)  # the parent has changed, so the resume is refused
