"""Refuse now what a run would refuse later, without starting it. For studies and dry runs."""

from functools import cached_property
from pathlib import Path

import torch

from gpt.config import Config
from gpt.console import say
from gpt.data.checksums import full_checksum
from gpt.data.dataset import TokenData, is_there, refuse_other_tokens
from gpt.records.checkpoint import newest_manifest
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import RunRecord
from gpt.training.code_check import Change, check_same, code_change
from gpt.training.code_identity import describe_code
from gpt.training.devices.device import choose_device
from gpt.training.devices.microbatch import microbatch_size
from gpt.training.parents import check_branch
from gpt.training.part_checks import check_sizes
from gpt.training.spec import RunSpec


def make_record(
    spec: RunSpec,
    data: TokenData | None,
    microbatch: int | None,
    commit: str | None = None,
    precision: str = "fp32",
) -> RunRecord:
    """Its config also has the settings that follow from the model's size and from the data."""
    code = describe_code(spec, commit)
    record = RunRecord(
        config=spec.config.updated(train={"tokens": spec.schedule.budget}),
        fingerprints={},
        code=code,
        fixed_microbatch=microbatch if code.depends_on_microbatch else None,
        start=spec.start,
        precision=precision,
    )
    if data:
        held_out = {"validation": data.validation, "test": data.test}
        slices = {name: tokens and tokens.part for name, tokens in held_out.items()}
        record.config = record.config.updated(data=slices)
        record.fingerprints = data.fingerprints
        record.checksums = data.checksums
        record.test_checksums = {name: full_checksum(t.file) for name, t in data.test_sets.items()}
        record.hub_datasets = data.hub_datasets
    return record


def lacks_its_gpu(config: Config) -> bool:
    is_for_gpus = config.train.device == "cuda" or config.train.precision == "tf32"
    return is_for_gpus and config.train.device != "cpu" and not torch.cuda.is_available()


class Preflight:
    """A dry run fetches no data and may have no GPU. `unchecked` names what it has to skip."""

    def __init__(self, spec: RunSpec, datasets: Path, ranks: int, *, is_dry: bool) -> None:
        config = spec.config
        self.spec = spec
        self.unchecked: list[str] = []
        self.microbatch: int | None = None
        self.data: TokenData | None = None

        check_sizes(spec, ranks)
        if is_dry and lacks_its_gpu(config):
            self.unchecked.append("the GPUs, as there is none here")
        else:
            device = choose_device(config.train, ranks=ranks)
            self.microbatch = microbatch_size(config, ranks, device)
        folders = [datasets / name for name in (*config.data.weights, *config.data.test_sets)]
        absent = [folder for folder in folders if not is_there(folder)]
        if is_dry and absent:
            refuse_other_tokens(absent[0])
            self.unchecked.append(f"the data, as {absent[0]} is not there yet")
        else:
            self.data = spec.open_data(datasets)

    @cached_property
    def record(self) -> RunRecord:
        return make_record(self.spec, self.data, self.microbatch)

    def like(self, earlier: RunRecord, seed: int, *, or_its_branch: bool = False) -> RunRecord:
        """The record with this seed. Without the data, its slices count as unchanged.

        A study may have begun it from a shorter run, which is no change.
        """
        config = self.record.config
        slices = {
            name: getattr(config.data, name) or getattr(earlier.config.data, name)
            for name in ("validation", "test")
        }
        branch = {"branch_from": earlier.config.train.branch_from} if or_its_branch else {}
        config = config.updated(train={"seed": seed, **branch}, data=slices)
        return self.record.model_copy(update={"config": config})

    def check_folder(
        self, folder: RunFolder, seed: int, remedy: str, *, or_its_branch: bool = False
    ) -> None:
        earlier = folder.report() or newest_manifest(folder)
        if earlier:
            now = self.like(earlier, seed, or_its_branch=or_its_branch)
            check_same(earlier, now, folder, remedy)
        elif self.spec.branch_point:
            for warning in check_branch(self.record, self.spec.branch_point):
                say(warning)
        elif self.data:
            self.spec.check_data(self.data)

    def code_change(self, folder: RunFolder, *, check_logits: bool = True) -> Change | None:
        if not (folder.report_file.exists() or folder.checkpoints() or self.spec.branch_point):
            return None  # without taking the time to describe the code
        return code_change(folder, self.record, self.spec, check_logits=check_logits)

    def steps_left(self, folder: RunFolder) -> int | None:
        """None for a run that is finished. One that has 0 left still has to be tested."""
        report = folder.report()
        if report and report.settles(self.spec.config):
            return None
        saved = newest_manifest(folder) or (
            self.spec.branch_point and self.spec.branch_point.manifest
        )
        return self.spec.schedule.steps - (saved.step if saved else 0)
