"""Find where a run had got to, make sure that it is the same run, and put its state back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from gpt.errors import UserError
from gpt.model.weights import first_misfit, read_shapes, read_tensors
from gpt.records.checkpoint import (
    METRICS_FILE,
    OPTIMIZER_FILE,
    WEIGHTS_FILE,
    Manifest,
    damage,
    manifests,
)
from gpt.records.metrics import StepMetrics, from_lines
from gpt.records.report import Experiment, RunReport
from gpt.records.run_folder import RunFolder
from gpt.training.devices.world import World
from gpt.training.loop.step import Trainer
from gpt.training.saving.writer import RunWriter


@dataclass(frozen=True)
class ResumePoint:
    manifest: Manifest
    rank: int  # one that can read it


def finished_report(folder: RunFolder, experiment: Experiment, world: World) -> RunReport | None:
    """The report of a run that has nothing left to do. Looking changes nothing in the folder."""

    def look() -> tuple[RunReport | None, bool]:
        report = folder.report()
        saved = list(manifests(folder))
        for earlier in filter(None, [report, *(manifest for _, manifest in saved)]):
            check_same(earlier, experiment, folder)
        if not report or not report.settles(experiment.config):
            return None, False
        if report.status == "diverged" or world.local_rank > 0:
            return report, report.status == "diverged"
        final = [path for path, manifest in saved if manifest.step == report.steps]
        return report, any(damage(path, (WEIGHTS_FILE,)) is None for path in final)

    findings = world.gather(world.agree(look))
    if any(report for report, _ in findings) and not any(is_whole for _, is_whole in findings):
        world.say(f"{folder.path} was finished, but its final weights are missing or damaged.")
    return next((report for report, is_whole in findings if is_whole), None)


def find_resume_point(
    folder: RunFolder, experiment: Experiment, writer: RunWriter, world: World
) -> ResumePoint | None:
    """The newest whole checkpoint on any machine. Ranks may have changed machines since."""
    newest = world.gather(world.agree(writer.newest))
    points = [ResumePoint(manifest, rank) for rank, manifest in enumerate(newest) if manifest]
    for point in points:  # again, now that no other run can write here
        check_same(point.manifest, experiment, folder)
    return max(points, key=lambda point: point.manifest.step, default=None)


def check_same(
    earlier: Experiment,
    now: Experiment,
    folder: RunFolder,
    remedy: str = "or give this one a folder of its own with --run-dir",
) -> None:
    if changes := now.changes_from(earlier):
        raise UserError(
            f"{folder.path} holds a different experiment: {'; '.join(changes)}. Change that back "
            f"to continue it, {remedy}."
        )


def restore(trainer: Trainer, point: ResumePoint, folder: RunFolder) -> list[StepMetrics]:
    """One rank reads the checkpoint into place and sends it on. Returns the run's history."""
    world, path = trainer.world, folder.checkpoint(point.manifest.step)
    state = {WEIGHTS_FILE: trainer.model.state_dict(), OPTIMIZER_FILE: trainer.optimizer.state()}
    is_reader = world.rank == point.rank
    for file, tensors in state.items():
        world.agree(partial(check_shapes, path / file, tensors) if is_reader else lambda: None)
        if is_reader:
            for name, saved in read_tensors(path / file):
                tensors[name].copy_(saved)
        for tensor in tensors.values():
            world.copy_from(point.rank, tensor)
    lines = (path / METRICS_FILE).read_text() if is_reader else ""
    return from_lines(world.gather(lines)[point.rank])


def check_shapes(path: Path, tensors: Mapping[str, Tensor]) -> None:
    if misfit := first_misfit(read_shapes(path), tensors):
        raise UserError(
            f"{path} does not fit the model or the optimizer as their code now is: {misfit}. Go "
            "back to the code that wrote it, or start a new run with --run-dir."
        )
