"""Save a run's state, and put it back. Every rank has to call each of these methods."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from torch import Tensor

from gpt.config.choice import PART_KEYS
from gpt.errors import UserError
from gpt.model.build import construct
from gpt.model.outputs import computes
from gpt.model.transformer import GPT
from gpt.model.weights import first_mismatch, read_header, read_metadata, read_shapes, read_tensors
from gpt.optim.state import State
from gpt.parts.trust import remember
from gpt.records.checkpoint import METRICS_FILE, OPTIMIZER_FILE, WEIGHTS_FILE, Manifest
from gpt.records.divergence import DivergenceWatch
from gpt.records.identity import CodeChange
from gpt.records.metrics import StepMetrics, from_lines
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import RunRecord
from gpt.records.scores import Score
from gpt.training.callbacks import Callback, next_multiple
from gpt.training.checkpointing.optimizer_file import collect, distribute
from gpt.training.checkpointing.writer import RunWriter, claim_folder
from gpt.training.code_check import BRANCH_KINDS, OWN_FOLDER, Change, CodeGuard, check_same
from gpt.training.code_identity import OTHER_LOGITS, late_inputs, source_difference, take_snapshot
from gpt.training.devices.world import World
from gpt.training.spec import RunSpec

if TYPE_CHECKING:
    from gpt.training.trainer import Trainer

T = TypeVar("T")


class ResumePoint(NamedTuple):
    path: Path
    manifest: Manifest
    rank: int
    """One that can read it."""
    is_parents: bool = False
    """Whether it is where a new branch begins."""


@dataclass
class Checkpointer:
    spec: RunSpec
    record: RunRecord
    folder: RunFolder
    writer: RunWriter
    world: World
    guard: CodeGuard

    point: ResumePoint | None = None
    watch: DivergenceWatch = field(init=False)
    """It tells which states are good enough to save."""
    code_changes: list[CodeChange] = field(default_factory=list)
    late_inputs: dict[str, str] = field(default_factory=dict)
    benchmarks: list[Score] = field(default_factory=list)
    """Those of an earlier report, which stay if the run only repeats its tests."""

    @property
    def run_id(self) -> str:
        is_resumed = self.point and not self.point.is_parents
        return self.point.manifest.run_id if self.point and is_resumed else self.world.launch

    def current_record(self) -> RunRecord:
        """The run's record, with what has been learned since it started."""
        code = self.record.code
        if code:
            self.late_inputs |= late_inputs(self.spec, known=code.inputs | self.late_inputs)
            code = code.model_copy(update={"inputs": code.inputs | self.late_inputs})
        return self.record.model_copy(update={"code": code, "code_changes": self.code_changes})

    # Saving

    def next_step(self, step: int) -> int:
        """The first step after `step` at which a checkpoint is due."""
        train = self.spec.config.train
        kept = [number for number in train.keep_steps if number > step]
        return min([next_multiple(step, train.checkpoint_interval), *kept])

    def begin(self, trainer: "Trainer", last_step: int) -> None:
        """Set the folder's records back to the step from which training starts."""
        earlier = self.world.run_on_all_ranks(self.folder.report)
        is_only_tested = earlier and earlier.steps == trainer.step == earlier.planned_steps
        self.benchmarks = earlier.benchmarks if earlier and is_only_tested else []
        self.writer.begin(self.record.config, trainer.history)
        # A branch then no longer needs its parent. A run with no step left would not save at all.
        if (self.point and self.point.is_parents) or trainer.step >= last_step:
            self.save(trainer, is_last=True)

    def save(self, trainer: "Trainer", *, is_last: bool) -> None:
        """A state that may be diverging is saved only if it is the last, and if it is finite."""
        val_loss = trainer.history[-1].val_loss if trainer.history else None
        is_good = self.watch.is_healthy and not self.watch.is_hopeless(val_loss or 0)
        is_wanted = self._has_finite_weights(trainer.model) if is_last else is_good
        if not is_wanted:
            return

        record = dict(self.current_record())
        manifest = Manifest(**record, run_id=self.run_id, step=trainer.step, val_loss=val_loss)
        last_good_step = trainer.step if is_good else trainer.step - 1
        if self.watch.bad_since:
            last_good_step = self.watch.bad_since - 1
        state = collect(trainer.optimizer, self.world)
        callbacks = _callback_state(trainer)
        state.layout["callbacks"] = callbacks.layout
        state = state._replace(tensors=state.tensors | callbacks.tensors)
        with trainer.eval_weights():
            self.writer.save(trainer.model, state, manifest, trainer.history, last_good_step)

    def finish(self, report: RunReport, history: list[StepMetrics]) -> None:
        self.world.run_on_all_ranks(lambda: self.writer.finish(report, history))

    def _has_finite_weights(self, model: GPT) -> bool:
        faults = sum((~tensor.isfinite()).any() for tensor in model.parameters())
        return not any(self.world.gather(bool(faults)))

    # Resuming

    def find_resume_point(self, last_step: int) -> ResumePoint | None:
        """The newest whole checkpoint on any machine, or else the one that a branch begins at."""
        config, world = self.spec.config, self.world
        points = []
        for rank, manifest in enumerate(world.gather(world.run_on_all_ranks(self.writer.newest))):
            if manifest:
                check_same(manifest, self.record, self.folder)  # again, now that we hold the lock
                points.append(ResumePoint(self.folder.checkpoint(manifest.step), manifest, rank))
        self.point = max(points, key=lambda point: point.manifest.step, default=None)
        if not self.point and self.spec.branch_point:
            self.point = ResumePoint(*self.spec.branch_point, rank=0, is_parents=True)
        if not self.point and config.train.branch_from:
            raise UserError(
                f"{self.folder.path} has no whole checkpoint. Run the same command to branch anew."
            )

        first_step = self.point.manifest.step if self.point else 0
        check_room = partial(self.writer.check_room, self.spec.schedule, first_step, last_step)
        world.run_on_all_ranks(check_room)
        self.watch = DivergenceWatch(config.model.vocab_size, config.train.divergence_patience)
        return self.point

    def empty_model(self, point: ResumePoint) -> GPT:
        """Its parts draw from the saved seed, as they may keep something that is no weight."""
        header = self._read(point, lambda: read_header(point.path / WEIGHTS_FILE))
        return construct(self.spec.config.model, header.seed if header else 0)

    def restore(self, trainer: "Trainer", point: ResumePoint) -> None:
        change = self._restore_weights(trainer.model, point)
        self._restore_optimizer_and_callbacks(trainer, point, is_new_code=bool(change))
        trainer.history += from_lines(self._read(point, (point.path / METRICS_FILE).read_text))
        self.watch.replay(trainer.history)

        self.code_changes = list(point.manifest.code_changes)
        if change:
            self.code_changes.append(CodeChange(step=trainer.step, names=change.difference.names))
            keep = partial(self.writer.keep_earlier_code, point.path, trainer.step)
            self.world.run_on_all_ranks(lambda: keep(change.difference.diff))
            self.world.say(f"Carrying on after a change to {change.names}")
        verb = "Branching at" if point.is_parents else "Resuming from"
        self.world.say(f"{verb} step {trainer.step:,}")

    def _restore_weights(self, model: GPT, point: ResumePoint) -> Change | None:
        """Refuses a checkpoint that other code wrote. Returns the change, if it is accepted."""
        earlier, path = point.manifest, point.path / WEIGHTS_FILE
        kinds = BRANCH_KINDS if point.is_parents else PART_KEYS
        compare = partial(source_difference, earlier, point.path, self.record, self.spec.code)
        difference = self._read(point, lambda: compare(kinds))
        if difference:
            self.guard.check(Change(difference, earlier, point.path), OWN_FOLDER)

        self._fill(point, path, model.state_dict())
        header = self._read(point, lambda: read_header(path))
        if header and not all(self.world.gather(computes(model, header.outputs))):
            difference = difference or OTHER_LOGITS
        change = Change(difference, earlier, point.path) if difference else None
        self.guard.check(change, OWN_FOLDER)
        return change

    def _restore_optimizer_and_callbacks(
        self, trainer: "Trainer", point: ResumePoint, *, is_new_code: bool
    ) -> None:
        path = point.path / OPTIMIZER_FILE
        layout = self._read(point, lambda: read_metadata(path))
        saved = State()
        if layout and "callbacks" in layout:
            saved = saved.to_receive(layout["callbacks"], self.world.device.target)

        def fill(tensors: Mapping[str, Tensor]) -> None:
            self._fill(point, path, {**tensors, **saved.tensors})

        distribute(trainer.optimizer, self.world, layout, fill, is_new_code=is_new_code)
        for prefix, callback in _by_prefix(trainer.callbacks):
            own = [name for name in saved.tensors if name.startswith(prefix)]
            if own:
                callback.load_state_dict({n.removeprefix(prefix): saved.tensors[n] for n in own})

    def _fill(self, point: ResumePoint, path: Path, tensors: Mapping[str, Tensor]) -> None:
        """One rank reads the file into place, and sends it to the others."""
        mismatch = self._read(point, lambda: first_mismatch(read_shapes(path), tensors))
        if mismatch:
            raise UserError(
                f"{path} does not fit the model or the optimizer as their code now is: {mismatch}. "
                "Go back to the code that wrote it, or start a new run with --run-dir."
            )
        if self.world.rank == point.rank:
            for name, values in read_tensors(path):
                tensors[name].detach().copy_(values)
        for tensor in tensors.values():
            self.world.copy_from(point.rank, tensor)

    def _read(self, point: ResumePoint, job: Callable[[], T]) -> T:
        """Run a job on the rank that has the checkpoint, and give its result to every rank."""
        own_job = job if self.world.rank == point.rank else lambda: None
        results = self.world.gather(self.world.run_on_all_ranks(own_job))
        return cast(T, results[point.rank])


@contextmanager
def open_checkpointer(
    spec: RunSpec, record: RunRecord, folder: RunFolder, world: World, guard: CodeGuard
) -> Iterator[Checkpointer]:
    """It holds the folder's lock, so no other run can write there."""
    with claim_folder(folder, take_snapshot(spec.code), world) as writer:
        remember(spec.code)  # having trained with it, the user trusts it
        yield Checkpointer(spec, record, folder, writer, world, guard)


def _by_prefix(callbacks: list[Callback]) -> Iterator[tuple[str, Callback]]:
    """A callback's tensors are stored under its class's name, and its number among that class."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield f"callbacks/{name}/{seen[name]}/", callback


def _callback_state(trainer: "Trainer") -> State:
    state = State()
    for prefix, callback in _by_prefix(trainer.callbacks):
        state.tensors |= {prefix + name: tensor for name, tensor in callback.state_dict().items()}
    return state
