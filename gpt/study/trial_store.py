"""Read the outcomes in a study's folder, and check that each run belongs to this study."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from gpt import files
from gpt.config import Config
from gpt.console import say
from gpt.data.dataset import HeldOut, TokenData
from gpt.errors import UserError
from gpt.model.build import build_model
from gpt.parts.tiny_model import tiny_config
from gpt.records.checkpoint import newest_manifest
from gpt.study.design import Study
from gpt.study.side_effects import side_effects
from gpt.study.trials import Outcome, Trial, Variant
from gpt.study.trunks import Trunks
from gpt.training.part_checks import check_parts, warnings_on_parts
from gpt.training.preflight import Preflight
from gpt.training.spec import own_kinds

REMEDY = "choose another --out"
# A config with every section in this order is one that a study wrote.
WHOLE_CONFIG = re.compile(
    rb"model:\n( .*\n)+data:\n( .*\n)+train:\n( .*\n)+wandb:\n( .*\n)+(imports:.*\n([- ] .*\n)*)?"
)


class TrialStore:
    def __init__(
        self,
        study: Study,
        datasets: Path,
        ranks: int,
        is_dry: bool,
        accept_code_change: bool = False,
    ) -> None:
        self.study = study
        self.datasets = datasets
        self.ranks = ranks
        self.is_dry = is_dry
        self.accept_code_change = accept_code_change
        self.accepted_changes: set[str] = set()  # by this command or an earlier one
        self.trunks = Trunks(study)
        self.outcomes: dict[Trial, Outcome] = {}
        self.preflights: dict[Variant, Preflight] = {}
        self._parts_checked: set[object] = set()
        self._logits_checked: set[Variant] = set()
        self._tried: set[Variant] = set()

    def check_all(self) -> None:
        """Refuse now what any listed run would refuse later."""
        for variant in self.study.variants:
            self.preflight(variant)
        for rung in self.study.rungs.values():
            for variants in rung.values():
                self._check_held_out(variants)
                self._warn_about(variants[0], rung[self.study.file.baseline][0])
                for variant in variants:
                    tuning = self.study.tuning_trials(variant) if len(variants) > 1 else []
                    for trial in [*tuning, *self.study.trials(variant)]:
                        self.of(trial)

    def of(self, trial: Trial) -> Outcome:
        if trial not in self.outcomes:
            remedy = f"or rename the arm, or {REMEDY}"
            outcome = _read(trial, self.study.file.test_set)
            _check_files(trial, outcome)
            preflight = self.preflight(trial.variant)
            preflight.check_folder(trial.folder, trial.seed, remedy, or_its_branch=True)
            changed = self._check_code(trial, remedy)
            self.outcomes[trial] = replace(outcome, changed_since=changed)
        return self.outcomes[trial]

    def can_run(self, variant: Variant) -> bool:
        """Check a point that extends a grid. The user's own parts may raise anything for it."""
        if variant not in self.preflights and variant not in self._tried:
            self._tried.add(variant)
            with suppress(Exception):
                self.preflight(variant)
        return variant in self.preflights

    def record(self, trial: Trial, *, was_stopped: bool) -> None:
        """Check and read a run whose process has ended."""
        self._check_ended(trial)
        outcome = _read(trial, self.study.file.test_set)
        is_crash = outcome.is_awaited and not was_stopped
        self.outcomes[trial] = Outcome("crashed") if is_crash else outcome

    def preflight(self, variant: Variant) -> Preflight:
        if variant not in self.preflights:
            try:
                preflight = Preflight(variant.spec, self.datasets, self.ranks, is_dry=self.is_dry)
                self._validate(variant)
                if not self.is_dry:
                    _ = preflight.record  # record the code as it is now, not hours later
            except UserError as error:
                raise UserError(f"Arm {variant.name}: {error}") from error
            self.preflights[variant] = preflight
        return self.preflights[variant]

    def _check_code(self, trial: Trial, remedy: str) -> list[str]:
        """Returns the files that have changed since the run, if the user accepts that."""
        is_first = trial.variant not in self._logits_checked  # one seed's logits are enough
        change = self.preflights[trial.variant].code_change(trial.folder, check_logits=is_first)
        if not change:
            if trial.folder.checkpoints():
                self._logits_checked.add(trial.variant)
            return []
        if not self.accept_code_change and change.difference.key not in self.accepted_changes:
            raise change.refusal(self.datasets, remedy)
        self.accepted_changes.add(change.difference.key)
        return change.difference.names

    def _datasets(self, variants: list[Variant]) -> list[tuple[TokenData, Config]]:
        """A dry run may lack some of them."""
        pairs = [(self.preflights[variant].data, variant.config) for variant in variants]
        return [(data, config) for data, config in pairs if data]

    def _check_held_out(self, variants: list[Variant]) -> None:
        """An arm needs a test loss, and the points of its grid the same validation loss."""
        datasets = self._datasets(variants)
        validations = {_loss_key(data, data.validation, config) for data, config in datasets}
        needs_held_out = len(variants) > 1 or not self.study.file.test_set
        if needs_held_out and not all(data.test for data, _ in datasets):
            raise UserError(
                f"Arm {variants[0].arm}: its dataset holds nothing out, so it cannot be tuned or "
                "tested. Prepare it with a --validation-fraction, or name a `test_set` and no grid."
            )
        if len(validations) > 1:
            raise UserError(
                f"Arm {variants[0].arm}: its grid's points have different tokens or contexts to be "
                "validated on, so none can be chosen. Make them arms, and name a `test_set`."
            )

    def _warn_about(self, variant: Variant, baseline: Variant) -> None:
        """Warn before the first run starts, while changing the study is still free."""
        if variant.warning:
            say(f"Arm {variant.name}: {variant.warning}.")
        for effect in side_effects(variant, baseline) if own_kinds(variant.config) else ():
            say(f"Arm {variant.name}: {effect}.")
        test_set = self.study.file.test_set
        tests = {
            config.model.context_length if test_set else _loss_key(data, data.test, config)
            for data, config in self._datasets([variant, baseline])
        }
        if len(tests) > 1:
            say(
                f"Arm {variant.name} will get no verdict, as its test tokens or context are not "
                "the baseline's. For arms of different data, name a `test_set`."
            )

    def _validate(self, variant: Variant) -> None:
        config = variant.config
        train = config.train
        if train.branch_from:
            raise UserError(
                "a branch keeps its parent's seed, so its runs would be no replicates. Use a "
                "`ladder` over budgets, or train.init_from."
            )
        # For shipped parts, only the model and the schedule are tried.
        settings = train if own_kinds(config) else (train.schedule, train.init_from)
        parts = (config.model, settings, variant.spec.code.digest)
        if parts not in self._parts_checked:
            check_parts(variant.spec)
            for warning in warnings_on_parts(config):
                say(f"Arm {variant.name}: {warning}")
            if train.init_from:
                variant.spec.initial_model()
            self._parts_checked.add(parts)
        if self.study.looks.last > 1 and not _depends_on_the_seed(config):
            raise UserError(
                "every seed would start from the same weights and read the same batches, so its "
                "runs would be no replicates. Set data.shuffle to true."
            )

    def _check_ended(self, trial: Trial) -> None:
        """Refuse a run during which gptlab, a library, the data or the parent changed."""
        ended = trial.folder.report() or newest_manifest(trial.folder)
        if not ended:
            return
        preflight = self.preflights[trial.variant]
        changes = ended.changes_from(preflight.like(ended, trial.seed, or_its_branch=True))
        code = preflight.code_change(trial.folder, check_logits=False)
        if code and code.difference.key not in self.accepted_changes:
            changes.append(f"there was a change to {', '.join(code.difference.names)}")
        if changes:
            aside = files.set_aside(trial.folder.path, "changed")
            raise UserError(
                f"Something changed while the study ran. In {trial.name}, {'; '.join(changes)}. "
                f"That run is set aside as {aside}. Change it back and run the same command, or "
                "choose another --out."
            )


def _loss_key(data: TokenData, held_out: HeldOut | None, config: Config) -> object:
    """Two losses can be compared if their keys are equal."""
    return data.checksums["validation"], held_out and held_out.part, config.model.context_length


def _read(trial: Trial, test_set: str | None) -> Outcome:
    report = trial.folder.report()
    if not report:
        return Outcome("pending")
    status = report.status if report.settles(trial.variant.config) else "stopped"
    loss = report.test_losses.get(test_set) if test_set else report.test_loss
    return Outcome(status, report.val_loss, loss if status == "completed" else None, report)


def _check_files(trial: Trial, outcome: Outcome) -> None:
    """Refuse a run that would overwrite the user's own files."""
    foreign = []
    if not WHOLE_CONFIG.fullmatch(files.head(trial.config_file)):
        foreign.append(trial.config_file)
        if files.head(trial.log_file):  # a log is ours only if the config beside it is
            foreign.append(trial.log_file)
    if outcome.is_awaited:
        trial.folder.check_is_ours(REMEDY)
    for name, content in trial.variant.spec.code.files.items():
        path = trial.variant.code_folder(trial.out) / name
        if files.head(path, len(content) + 1) != content:
            foreign.append(path)
    files.refuse_foreign(filter(os.path.lexists, foreign), REMEDY)


def _depends_on_the_seed(config: Config) -> bool:
    """`train.nudge` does not count, as it changes only the rounding."""
    if config.data.shuffle or config.model.drop_rate:
        return True
    if config.train.init_from:
        return False
    one, other = (build_model(tiny_config(config.model), seed).parameters() for seed in (0, 1))
    return not all(map(torch.equal, one, other))
