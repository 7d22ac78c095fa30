"""What a run takes from its parent: the model that it starts from, or the run that it branches off.

With `train.init_from`, a run takes weights and starts a new optimizer. With `train.branch_from`, it
carries a checkpoint further, and may change only the budget, the rates and the schedule.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpt.config import Config, ModelConfig
from gpt.config.choice import NETWORK_KINDS, PART_KEYS, Choice, chosen
from gpt.config.loading import Setting, flatten, names_a_part, part_key
from gpt.config.schema import BRANCH_KEYS, RATE_KEYS
from gpt.data.batches import order_key
from gpt.data.dataset import role
from gpt.data.mixture import counts
from gpt.data.unseen import ConsumedData
from gpt.errors import UserError
from gpt.inference.loading import LoadedModel, checkpoint_code, locate
from gpt.model.registry import live_parts
from gpt.model.transformer import GPT
from gpt.model.weights import assemble, checksum
from gpt.optim.schedule import Schedule
from gpt.parts.binding import shipped_parts
from gpt.parts.code import Code
from gpt.parts.extract import extract
from gpt.parts.importer import run_code
from gpt.parts.trust import check_trusted, unknown_files
from gpt.records.checkpoint import (
    MANIFEST_FILE,
    METRICS_FILE,
    Manifest,
    damage,
    manifests,
    read_manifest,
)
from gpt.records.lineage import Start
from gpt.records.metrics import read_metrics
from gpt.records.run_folder import WEIGHTS_FILE, RunFolder
from gpt.records.run_record import RunRecord

# These describe how a model is trained, and not what its weights compute.
MODEL_KEYS_NOT_INHERITED = {"drop_rate", "init", "zero_init"}
# The ranks are set up before a parent is read. The last two are about the parent's own run.
TRAIN_KEYS_NOT_INHERITED = {"device", "precision", "deterministic", "collective_timeout"}
TRAIN_KEYS_NOT_INHERITED |= {"keep_steps", "warmup_steps"}
INHERITED_FILE = "inherited_parts.py"


class Checkpoint(NamedTuple):
    path: Path
    manifest: Manifest


class Parent(NamedTuple):
    name: str
    model: ModelConfig
    code: Code
    start: Start | None
    config: Config | None = None
    """For a branch, which inherits all of it."""
    checkpoint: Checkpoint | None = None
    """For a branch, until it has a checkpoint of its own."""


def own_parent(folder: RunFolder) -> Parent | None:
    """Once a run has a checkpoint, that has all that the run needs of its parent."""
    for path, manifest in manifests(folder):
        config, code = manifest.config, checkpoint_code(path, manifest)
        return Parent(config.train.parent or "", config.model, code, manifest.start, config)
    return None


def from_model(name: str, loaded: LoadedModel) -> Parent:
    start = Start(sha256=checksum(loaded.model.state_dict()))
    if loaded.run:
        start = _start_after(loaded.run, start.sha256, loaded.folder if loaded.manifest else None)
        start.step = loaded.run.step if loaded.manifest else None
        start.tokens_before = start.tokens
        start.visits = _data_consumed_by(loaded.run)
    start.added_tokens = loaded.added_tokens
    return Parent(name, loaded.model.config, loaded.code, start)


def from_checkpoint(name: str) -> Parent:
    path = locate(name)
    if not (path / MANIFEST_FILE).exists():
        raise UserError(
            f"{name} has no optimizer to branch with. Name a run or one of its checkpoints, or "
            "start from its weights with train.init_from."
        )
    problem = damage(path)
    if problem:
        raise UserError(f"{path} is damaged: {problem}. Branch from another checkpoint.")
    run = read_manifest(path)
    start = _start_after(run, run.sha256[WEIGHTS_FILE], path)
    start.is_branch = True
    start.step = run.step
    if run.start:
        start.tokens_before = run.start.tokens_before
        start.visits = run.start.visits
        start.added_tokens = run.start.added_tokens
    code = checkpoint_code(path, run)
    return Parent(name, run.config.model, code, start, run.config, Checkpoint(path, run))


def inherit_model_settings(config: Config, settings: list[Setting], parent: ModelConfig) -> Config:
    """The model's keys that the user left out, and the options of each part that stays."""
    own_keys = config.model.model_fields_set | MODEL_KEYS_NOT_INHERITED
    changes = {key: value for key, value in parent if key not in own_keys}
    named = {part_key(setting.key) for setting in settings if names_a_part(setting)}
    for kind in NETWORK_KINDS:
        ours, theirs = chosen(config.model, kind), chosen(parent, kind)
        if PART_KEYS[kind] not in named or str(ours) == str(theirs):
            key = PART_KEYS[kind].removeprefix("model.")
            changes[key] = Choice(theirs, theirs.options | ours.options)
    return config.updated(model=changes)


def inherit_parts(config: Config, code: Code, parents_code: Code, is_trusted: bool) -> Code:
    """Add the parent's copy of each part of the model that the user has not defined."""
    named = [(kind, str(chosen(config.model, kind))) for kind in NETWORK_KINDS]
    missing = [part for part in named if part not in run_code(code) | live_parts()]
    if not missing or not parents_code.files:
        return code
    if not is_trusted and not shipped_parts().keys() >= set(missing):
        check_trusted(parents_code, "The run")
    if is_trusted or not unknown_files(parents_code):
        code |= extract(parents_code, missing, INHERITED_FILE)
    return code


def with_weights_of(parent: LoadedModel, config: Config) -> GPT:
    name = config.train.init_from
    for key, ours, theirs in [
        ("data.tokenizer", config.data.tokenizer, parent.tokenizer),
        ("model.n_heads", config.model.n_heads, parent.model.config.n_heads),
    ]:
        if ours != theirs:
            raise UserError(f"{key} is {ours}, but that of {name} is {theirs}. Set it to {theirs}.")
    weights = parent.model.state_dict()
    table = "position_embedding.weight"
    if parent.model.config.positions == "learned" and table in weights:
        weights[table] = weights[table][: config.model.context_length]  # the context may shrink
    return assemble(config.model, parent.model.seed, weights, name)


def branch_settings(parent: Config, name: str) -> list[Setting]:
    """They go before the branch's own."""
    left_out = {"wandb": True, "imports": True, "train": TRAIN_KEYS_NOT_INHERITED}
    return flatten(parent.model_dump(exclude=left_out), name)  # type: ignore[arg-type]


def branch_code(config: Config, code: Code, parent: Parent, is_trusted: bool) -> Code:
    """A branch that brings no code of its own has its parent's."""
    named = {(kind, str(choice)) for kind, choice in config.choices.items()}
    if code.files or not named.isdisjoint(live_parts()):
        return code
    if not is_trusted:
        check_trusted(parent.code, parent.name)
    return parent.code


def keep_warmup(config: Config, parent: Config) -> Config:
    """The same fraction of a larger budget would be more steps, and warm up a second time."""
    train, schedule = config.train, Schedule.of(config)
    if train.warmup_steps is not None or train.warmup_fraction != parent.train.warmup_fraction:
        return config
    steps = replace(schedule, train=parent.train, budget=int(parent.train.tokens)).warmup_steps
    if steps == schedule.warmup_steps and parent.train.warmup_steps is None:
        return config
    return config.model_copy(update={"train": train.model_copy(update={"warmup_steps": steps})})


def check_branch(branch: RunRecord, parent: Checkpoint) -> list[str]:
    """Refuse a branch that changes more than it may. Returns warnings."""
    theirs, step = parent.manifest.config, parent.manifest.step
    schedule = Schedule.of(branch.config)
    if schedule.steps <= step:
        raise UserError(
            f"{parent.path} is at step {step:,}, and this run ends at step {schedule.steps:,}. "
            "Raise train.tokens, which counts the parent's too, or branch from an earlier "
            "checkpoint."
        )
    changes = _without_allowed_changes(branch, theirs).changes_from(parent.manifest)
    if changes:
        raise UserError(
            f"A branch may change the budget, the rates and the schedule, but from {parent.path}: "
            f"{'; '.join(changes)}. Change that back, or use train.init_from, which starts a new "
            "optimizer."
        )

    ours = branch.config.train
    has_same_peaks = all(getattr(ours, key) == getattr(theirs.train, key) for key in RATE_KEYS)
    has_same_past = all(
        metrics.learning_rate == ours.learning_rate * schedule.lr_factor(metrics.step)
        for metrics in read_metrics(parent.path / METRICS_FILE)
    )
    if has_same_peaks and has_same_past:
        return []
    return [
        f"Up to step {step:,} the parent's rates were not this schedule's, so the branch is not "
        "the run that this config would make from the start."
    ]


def _without_allowed_changes(branch: RunRecord, parent: Config) -> RunRecord:
    train = {key: getattr(parent.train, key) for key in (*BRANCH_KEYS, "branch_from")}
    data = {"validation": parent.data.validation, "test": parent.data.test}
    code = branch.code and branch.code.model_copy()
    if code:
        code.options = {k: v for k, v in code.options.items() if "train.schedule" not in k}
    config = branch.config.updated(train=train, data=data)
    return branch.model_copy(update={"config": config, "code": code, "start": None})


def _start_after(run: Manifest, sha256: str, checkpoint: Path | None) -> Start:
    home = checkpoint.resolve().parent if checkpoint else Path()
    return Start(
        sha256=sha256,
        name=home.parent.name if home.name == "checkpoints" else None,
        tokens=run.total_tokens,
        are_all_known=run.start.are_all_known if run.start else not run.config.train.init_from,
    )


def _data_consumed_by(run: Manifest) -> dict[str, list[ConsumedData]]:
    """By each training file's fingerprint, what the run and its own parents have read of it."""
    config = run.config
    consumed = dict(run.start.visits if run.start else {})
    taken = counts(run.step * config.train.batch_size, list(config.data.weights.values()))
    for dataset, sequences in enumerate(taken):
        if sequences:
            file = run.fingerprints[role("train", dataset)]
            own = (config.model.context_length, order_key(config, dataset), sequences)
            consumed[file] = [*consumed.get(file, []), own]
    return consumed
