"""Find where a run had got to, make sure that it is the same run, and put its state back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from torch import Tensor

from gpt.config.schema import BRANCH_KEYS
from gpt.errors import UserError
from gpt.model.outputs import computes
from gpt.model.weights import first_mismatch, read_header, read_metadata, read_shapes, read_tensors
from gpt.records.checkpoint import (
    METRICS_FILE,
    OPTIMIZER_FILE,
    WEIGHTS_FILE,
    Manifest,
    damage,
    manifests,
)
from gpt.records.metrics import StepMetrics, from_lines
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import RunRecord
from gpt.training.checkpointing.optimizer_file import distribute
from gpt.training.checkpointing.writer import RunWriter
from gpt.training.devices.world import World
from gpt.training.trainer import Trainer

T = TypeVar("T")

OWN_FOLDER = "or give this one a folder of its own with --run-dir"


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    manifest: Manifest
    rank: int  # one that can read it


def finished_report(folder: RunFolder, experiment: RunRecord, world: World) -> RunReport | None:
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

    findings = world.gather(world.run_on_all_ranks(look))
    if any(report for report, _ in findings) and not any(is_whole for _, is_whole in findings):
        world.say(f"{folder.path} was finished, but its final weights are missing or damaged.")
    return next((report for report, is_whole in findings if is_whole), None)


def find_resume_point(
    folder: RunFolder, experiment: RunRecord, writer: RunWriter, world: World
) -> ResumePoint | None:
    """The newest whole checkpoint on any machine. Ranks may have changed machines since."""
    newest = world.gather(world.run_on_all_ranks(writer.newest))
    points = [ResumePoint(folder.checkpoint(m.step), m, rank) for rank, m in enumerate(newest) if m]
    for point in points:  # again, now that no other run can write here
        check_same(point.manifest, experiment, folder)
    return max(points, key=lambda point: point.manifest.step, default=None)


def check_same(
    earlier: RunRecord, now: RunRecord, folder: RunFolder, remedy: str = OWN_FOLDER
) -> None:
    if changes := now.changes_from(earlier):
        raise UserError(
            f"{folder.path} holds a different experiment: {'; '.join(changes)}. Change that back "
            f"to continue it, {remedy}.{_way_on(earlier, now, folder)}"
        )


def _way_on(earlier: RunRecord, now: RunRecord, folder: RunFolder) -> str:
    keys = {key.split(".")[1] for key in earlier.config.differences(now.config)}
    saved = folder.checkpoints()
    if not keys or not keys <= {*BRANCH_KEYS} or not saved:
        return ""
    return (
        f" To carry it further, start a new run with --set train.branch_from={saved[0]}, or from "
        f"a checkpoint before its rate fell. It has those of steps {folder.listed_steps()}."
    )


def saved_seed(point: ResumePoint, world: World) -> int:
    """That of the parts' constructors, which with `init_from` is the first run's."""
    path = point.path / WEIGHTS_FILE
    header = on_reader(lambda: read_header(path), point, world)
    return header.seed if header else 0


def restore_weights(trainer: Trainer, point: ResumePoint) -> bool:
    """Returns whether they give the logits that were saved with them."""
    world, path = trainer.world, point.path / WEIGHTS_FILE
    _fill(path, point, world, trainer.model.state_dict())
    header = on_reader(lambda: read_header(path), point, world)
    return not header or all(world.gather(computes(trainer.model, header.outputs)))


def restore_optimizer(trainer: Trainer, point: ResumePoint, *, is_new_code: bool) -> None:
    world, path = trainer.world, point.path / OPTIMIZER_FILE
    layout = on_reader(lambda: read_metadata(path), point, world)
    fill = partial(_fill, path, point, world)
    distribute(trainer.updater, world, layout, fill, is_new_code=is_new_code)


def saved_history(point: ResumePoint, world: World) -> list[StepMetrics]:
    return from_lines(on_reader((point.path / METRICS_FILE).read_text, point, world))


def _fill(path: Path, point: ResumePoint, world: World, tensors: Mapping[str, Tensor]) -> None:
    """One rank reads the file into place, and sends it on."""
    on_reader(partial(check_shapes, path, tensors), point, world)
    if world.rank == point.rank:
        for name, values in read_tensors(path):
            tensors[name].detach().copy_(values)
    for tensor in tensors.values():
        world.copy_from(point.rank, tensor)


def on_reader(job: Callable[[], T], point: ResumePoint, world: World) -> T:
    """Its result, on every rank."""
    result = world.run_on_all_ranks(job if world.rank == point.rank else lambda: None)
    return cast(T, world.gather(result)[point.rank])


def check_shapes(path: Path, tensors: Mapping[str, Tensor]) -> None:
    if mismatch := first_mismatch(read_shapes(path), tensors):
        raise UserError(
            f"{path} does not fit the model or the optimizer as their code now is: {mismatch}. Go "
            "back to the code that wrote it, or start a new run with --run-dir."
        )
