"""Find where a run had got to, make sure that it is the same run, and put its state back."""

from dataclasses import dataclass

import torch

from gpt.errors import UserError
from gpt.model.weights import read_tensors
from gpt.records.checkpoint import METRICS_FILE, OPTIMIZER_FILE, WEIGHTS_FILE, Manifest
from gpt.records.metrics import StepMetrics, from_lines
from gpt.records.report import Experiment, RunReport
from gpt.records.run_folder import RunFolder
from gpt.training.keeper import Keeper
from gpt.training.step import Trainer
from gpt.training.world import World


@dataclass(frozen=True)
class ResumePoint:
    manifest: Manifest
    rank: int  # one that can read it


def finished_report(folder: RunFolder, experiment: Experiment, world: World) -> RunReport | None:
    """The report of a run that has nothing left to do. Looking changes nothing in the folder."""
    for report in world.gather(world.agree(folder.report)):
        if report:
            check_same(report, experiment, folder)
            if report.status != "stopped":
                return report
    return None


def find_resume_point(
    folder: RunFolder, experiment: Experiment, keeper: Keeper, world: World
) -> ResumePoint | None:
    """The newest whole checkpoint on any machine. Ranks may have changed machines since."""
    manifests = world.gather(world.agree(keeper.newest))
    points = [ResumePoint(manifest, rank) for rank, manifest in enumerate(manifests) if manifest]
    for point in points:
        check_same(point.manifest, experiment, folder)
    return max(points, key=lambda point: point.manifest.step, default=None)


def check_same(
    earlier: Experiment,
    now: Experiment,
    folder: RunFolder,
    remedy: str = "or give this one a folder of its own with --run-dir",
) -> None:
    changes = [
        f"{key} was {before} and is now {after}"
        for key, (before, after) in earlier.config.differences(now.config).items()
    ] + [
        f"the fingerprint of {name}.safetensors has changed"
        for name in now.fingerprints
        if earlier.fingerprints.get(name) != now.fingerprints[name]
    ]
    if changes:
        raise UserError(
            f"{folder.path} holds a different experiment: {'; '.join(changes)}. Change that back "
            f"to continue it, {remedy}."
        )


@torch.no_grad()
def restore(trainer: Trainer, point: ResumePoint, folder: RunFolder) -> list[StepMetrics]:
    """One rank reads the checkpoint into place and sends it on. Returns the run's history."""
    world, path = trainer.world, folder.checkpoint(point.manifest.step)
    state = {WEIGHTS_FILE: trainer.model.state_dict(), OPTIMIZER_FILE: trainer.optimizer.state()}
    lines = ""
    for file, tensors in state.items():
        if world.rank == point.rank:
            for name, saved in read_tensors(path / file):
                tensors[name].copy_(saved)
        for tensor in tensors.values():
            world.copy_from(point.rank, tensor)
    if world.rank == point.rank:
        lines = (path / METRICS_FILE).read_text()
    return from_lines(world.gather(lines)[point.rank])
