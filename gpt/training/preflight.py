"""Refuse now what a run would refuse later, without starting it. For studies and dry runs."""

from functools import cached_property
from pathlib import Path

import torch

from gpt.config import Config
from gpt.console import say
from gpt.data.checksums import full_checksum
from gpt.data.dataset import TokenData, is_there, refuse_other_tokens
from gpt.optim.schedule import Schedule
from gpt.parts.provenance import Checkout
from gpt.records.checkpoint import newest_manifest
from gpt.records.identity import CodeRecord
from gpt.records.run_folder import RunFolder
from gpt.records.run_record import RunRecord
from gpt.training.branching import check_branch
from gpt.training.checkpointing.resume import check_same
from gpt.training.code_check import Change, code_change
from gpt.training.code_identity import describe_code
from gpt.training.devices.device import choose_device
from gpt.training.devices.microbatch import microbatch_size, rank_share
from gpt.training.part_checks import check_kept_steps
from gpt.training.spec import RunSpec


def experiment_of(
    recipe: RunSpec, data: TokenData | None, code: CodeRecord, microbatch: int | None
) -> RunRecord:
    """Fill in the settings that depend on the model's size or on the data."""
    held_out = {"validation": data.validation, "test": data.test} if data else {}
    slices = {name: tokens and tokens.part for name, tokens in held_out.items()}
    test_sets = data.test_sets if data else {}
    return RunRecord(
        config=recipe.config.updated(
            train={"tokens": Schedule.of(recipe.config).budget}, data=slices
        ),
        fingerprints=data.fingerprints if data else {},
        checksums=data.checksums if data else {},
        test_checksums={name: full_checksum(test.file) for name, test in test_sets.items()},
        hub_datasets=data.hub_datasets if data else [],
        code=code,
        fixed_microbatch=microbatch if code.depends_on_microbatch else None,
        start=recipe.start,
    )


def lacks_its_gpu(config: Config) -> bool:
    is_for_gpus = config.train.device == "cuda" or config.train.precision == "tf32"
    return is_for_gpus and config.train.device != "cpu" and not torch.cuda.is_available()


class Preflight:
    """A dry run fetches no data and may have no GPU. `unchecked` names what it has to skip."""

    def __init__(self, recipe: RunSpec, datasets: Path, ranks: int, *, is_dry: bool) -> None:
        config = recipe.config
        self.recipe, self.plan = recipe, Schedule.of(config)
        self.unchecked: list[str] = []
        self.microbatch, self.data = None, None

        rank_share(config.train, ranks)
        check_kept_steps(config, recipe.trunk.manifest.step if recipe.trunk else 0)
        if is_dry and lacks_its_gpu(config):
            self.unchecked.append("the GPUs, as there is none here")
        else:
            device = choose_device(config.train, ranks=ranks)
            self.microbatch = microbatch_size(config, ranks, device)
        folders = [datasets / name for name in (*config.data.weights, *config.data.test_sets)]
        if is_dry and (absent := next((f for f in folders if not is_there(f)), None)):
            refuse_other_tokens(absent)
            self.unchecked.append(f"the data, as {absent} is not there yet")
        else:
            self.data = recipe.open_data(datasets)

    @cached_property
    def experiment(self) -> RunRecord:
        code = describe_code(self.recipe.config, self.recipe.code, Checkout())
        return experiment_of(self.recipe, self.data, code, self.microbatch)

    def like(self, earlier: RunRecord, seed: int, *, or_its_branch: bool = False) -> RunRecord:
        """The experiment with this seed. Without the data, its slices count as unchanged.

        A study may have begun it from a shorter run, which is no change.
        """
        config = self.experiment.config
        slices = {
            name: getattr(config.data, name) or getattr(earlier.config.data, name)
            for name in ("validation", "test")
        }
        branch = {"branch_from": earlier.config.train.branch_from} if or_its_branch else {}
        config = config.updated(train={"seed": seed, **branch}, data=slices)
        return self.experiment.model_copy(update={"config": config})

    def check_folder(
        self, folder: RunFolder, seed: int, remedy: str, *, or_its_branch: bool = False
    ) -> None:
        if earlier := folder.report() or newest_manifest(folder):
            check_same(
                earlier, self.like(earlier, seed, or_its_branch=or_its_branch), folder, remedy
            )
        elif trunk := self.recipe.trunk:
            for remark in check_branch(self.experiment, trunk):
                say(remark)
        elif self.data:
            self.recipe.check_data(self.data)

    def code_change(self, folder: RunFolder, *, check_logits: bool = True) -> Change | None:
        if not (folder.report_file.exists() or folder.checkpoints() or self.recipe.trunk):
            return None  # without taking the time to describe the code
        return code_change(folder, self.experiment, self.recipe, check_logits=check_logits)

    def steps_left(self, folder: RunFolder) -> int | None:
        """None for a run that is finished. One that has 0 left still has to be tested."""
        if (report := folder.report()) and report.settles(self.recipe.config):
            return None
        saved = newest_manifest(folder) or (self.recipe.trunk and self.recipe.trunk.manifest)
        return self.plan.steps - (saved.step if saved else 0)
