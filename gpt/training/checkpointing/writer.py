"""Who writes the run folder, and how.

One rank writes each distinct folder: rank 0 alone where machines share a file system, and one rank
on each machine where they do not. Every other rank gets a RunWriter that does nothing.
"""

import json
import os
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpt import files
from gpt.config import Config
from gpt.console import size
from gpt.errors import UserError
from gpt.model.outputs import record_outputs
from gpt.model.transformer import GPT
from gpt.model.weights import METADATA_KEY, Header, save_tensors, save_weights
from gpt.optim.schedule import Schedule
from gpt.records import checkpoint
from gpt.records.checkpoint import METRICS_FILE, OPTIMIZER_FILE, WEIGHTS_FILE, Manifest
from gpt.records.code_folder import Snapshot, keep_earlier_code
from gpt.records.metrics import StepMetrics, to_lines
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.training.callbacks import Callback
from gpt.training.checkpointing.host_copy import HostCopy
from gpt.training.checkpointing.optimizer_file import OptimizerFile
from gpt.training.devices.world import World


class RunWriter(Callback):
    def newest(self) -> Manifest | None:
        return None

    def check_room(self, schedule: Schedule, first_step: int, last_step: int) -> None: ...

    def keep_earlier_code(self, home: Path, step: int, diff: str) -> None: ...

    def begin(self, config: Config, history: list[StepMetrics]) -> None: ...

    def save(
        self,
        model: GPT,
        state: OptimizerFile,
        manifest: Manifest,
        history: list[StepMetrics],
        good_until: int,
    ) -> None: ...

    def set_aside_from(self, step: int) -> None: ...

    def finish(self, report: RunReport, history: list[StepMetrics]) -> None: ...


class FolderWriter(RunWriter):
    def __init__(self, folder: RunFolder, snapshot: Snapshot, thread: ThreadPoolExecutor) -> None:
        self.folder, self.snapshot, self.thread = folder, snapshot, thread
        self.weights, self.moments = HostCopy(), HostCopy()
        self.saving: Future[None] = thread.submit(lambda: None)

    def newest(self) -> Manifest | None:
        return checkpoint.newest_whole(self.folder)

    def check_room(self, schedule: Schedule, first_step: int, last_step: int) -> None:
        check_room(self.folder, schedule, first_step, last_step)

    def keep_earlier_code(self, home: Path, step: int, diff: str) -> None:
        keep_earlier_code(home, self.folder.path, step, diff)

    def begin(self, config: Config, history: list[StepMetrics]) -> None:
        self.snapshot.write(self.folder.path)
        self.folder.begin(config, history)
        checkpoint.update_links(self.folder)

    def log(self, metrics: list[StepMetrics]) -> None:
        if self.saving.done():
            self.saving.result()  # a failed save ends the run now, not at the next one
        self.folder.log(metrics)

    def save(
        self,
        model: GPT,
        state: OptimizerFile,
        manifest: Manifest,
        history: list[StepMetrics],
        good_until: int,
    ) -> None:
        """Copy the state to the host, and write it while a GPU carries on."""
        self.saving.result()
        config, path = manifest.config, self.folder.checkpoint(manifest.step)
        header = Header(
            model=config.model,
            tokenizer=config.data.tokenizer,
            seed=model.seed,
            outputs=record_outputs(model),
        )
        weights, moments = self.weights.start(model.state_dict()), self.moments.start(state.tensors)
        layout, history = {METADATA_KEY: json.dumps(state.layout)}, list(history)

        def write() -> None:
            if not path.exists():
                with files.new_folder(path) as partial:
                    save_weights(partial / WEIGHTS_FILE, weights(), header)
                    save_tensors(partial / OPTIMIZER_FILE, moments(), layout)
                    self.snapshot.write(partial)
                    (partial / METRICS_FILE).write_text(to_lines(history))
                    checkpoint.seal(partial, manifest)
            checkpoint.update_links(self.folder)
            checkpoint.prune(self.folder, config.train, good_until)

        self.saving = self.thread.submit(write)
        if model.device.type == "cpu":  # where nothing was copied
            self.saving.result()

    def set_aside_from(self, step: int) -> None:
        self.saving.result()
        checkpoint.set_aside_from(self.folder, step)

    def finish(self, report: RunReport, history: list[StepMetrics]) -> None:
        self.saving.result()
        self.folder.finish(report, history)


def check_room(folder: RunFolder, schedule: Schedule, first_step: int, last_step: int) -> None:
    needed = schedule.disk_needed(first_step, last_step, len(folder.checkpoints()))
    free = files.free_space(folder.path)
    if needed > free and (first_step < last_step or not folder.checkpoints()):
        raise UserError(
            f"The disk of {folder.path} has {size(free)} free, and the run needs "
            f"{size(needed)}. Make room, lower train.keep_checkpoints, or change --run-dir."
        )


@contextmanager
def claim_folder(folder: RunFolder, snapshot: Snapshot, world: World) -> Iterator[RunWriter]:
    """Machines take turns. One that finds this launch's name in the lock file shares the folder."""
    writer = RunWriter()

    def claim() -> RunWriter:
        holder = files.head(folder.lock_file).decode(errors="replace")
        if world.launch in holder:
            return RunWriter()
        folder.check_is_ours()
        files.refuse_foreign(snapshot.foreign_files(folder.path), "choose another --run-dir")
        busy = (
            f"{folder.path} is in use by {holder.partition(',')[0] or 'another run'}. Stop that "
            "run first, or choose another --run-dir."
        )
        lock = stack.enter_context(files.lock(folder.lock_file, if_taken=busy))
        with files.writing(folder.lock_file):
            lock.truncate(0)
            name = f"process {os.getpid()} on {socket.gethostname()}, launch {world.launch}\n"
            lock.write(name.encode())
            os.fsync(lock.fileno())
        stack.callback(lock.truncate, 0)  # so that a shared run folder names no host
        return FolderWriter(folder, snapshot, stack.enter_context(ThreadPoolExecutor(1)))

    with ExitStack() as stack:
        for rank, local_rank in enumerate(world.gather(world.local_rank)):
            if local_rank == 0 and rank == world.rank:
                writer = world.run_on_all_ranks(claim)
            elif local_rank == 0:
                world.run_on_all_ranks(lambda: None)
        yield writer
