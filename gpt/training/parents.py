"""What a run takes from the model that it starts from, but for the weights themselves."""

from pathlib import Path
from typing import NamedTuple

from gpt.config import Config, ModelConfig
from gpt.data.batches import order_key
from gpt.data.dataset import role
from gpt.data.mixture import counts
from gpt.errors import UserError
from gpt.inference.loading import LoadedModel, checkpoint_code, locate
from gpt.model.weights import checksum
from gpt.parts.code import Code
from gpt.records.checkpoint import MANIFEST_FILE, Manifest, damage, manifests, read_manifest
from gpt.records.lineage import Start
from gpt.records.run_folder import WEIGHTS_FILE, RunFolder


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
    """Of a branch's parent, until the branch has one of its own."""


def own_parent(folder: RunFolder) -> Parent | None:
    """Once a run has a checkpoint, it no longer needs the model that it started from."""
    for path, manifest in manifests(folder):
        config, code = manifest.config, checkpoint_code(path, manifest)
        return Parent(config.train.parent or "", config.model, code, manifest.start, config)
    return None


def model_as_ancestor(name: str, loaded: LoadedModel) -> Parent:
    start = Start(sha256=checksum(loaded.model.state_dict()))
    if run := loaded.run:
        start = _after(run, start.sha256, loaded.folder if loaded.manifest else None)
        start.step = run.step if loaded.manifest else None
        start.tokens_before, start.visits = start.tokens, _visits_after(run)
    start.added_tokens = loaded.added_tokens
    return Parent(name, loaded.model.config, loaded.code, start)


def checkpoint_as_ancestor(name: str) -> Parent:
    if not ((path := locate(name)) / MANIFEST_FILE).exists():
        raise UserError(
            f"{name} has no optimizer to branch with. Name a run or one of its checkpoints, or "
            "start from its weights with train.init_from."
        )
    if problem := damage(path):
        raise UserError(f"{path} is damaged: {problem}. Branch from another checkpoint.")
    run = read_manifest(path)
    start = _after(run, run.sha256[WEIGHTS_FILE], path)
    start.is_branch, start.step = True, run.step
    if earlier := run.start:
        start.tokens_before, start.visits = earlier.tokens_before, earlier.visits
        start.added_tokens = earlier.added_tokens
    code = checkpoint_code(path, run)
    return Parent(name, run.config.model, code, start, run.config, Checkpoint(path, run))


def _after(run: Manifest, sha256: str, checkpoint: Path | None) -> Start:
    home = checkpoint.resolve().parent if checkpoint else Path()
    return Start(
        sha256=sha256,
        name=home.parent.name if home.name == "checkpoints" else None,
        tokens=run.total_tokens,
        are_all_known=run.start.are_all_known if run.start else not run.config.train.init_from,
    )


def _visits_after(run: Manifest) -> dict[str, list[tuple[int, str | None, int]]]:
    config, visits = run.config, dict(run.start.visits if run.start else {})
    taken = counts(run.step * config.train.batch_size, list(config.data.weights.values()))
    for number, sequences in enumerate(taken):
        if sequences:
            file = run.fingerprints[role("train", number)]
            own = config.model.context_length, order_key(config, number), sequences
            visits[file] = [*visits.get(file, []), own]
    return visits
