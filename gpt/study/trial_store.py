"""The outcomes in a study's folder. A run counts only once it is checked to be this study's."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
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

WHOLE_CONFIG = re.compile(
    rb"model:\n( .*\n)+data:\n( .*\n)+train:\n( .*\n)+wandb:\n( .*\n)+(imports:.*\n([- ] .*\n)*)?"
)


@dataclass
class TrialStore:
    study: Study
    datasets: Path
    ranks: int
    is_dry: bool
    accept_code_change: bool = False
    accepted_changes: set[str] = field(default_factory=set)
    """The keys of those that this command or an earlier one has accepted."""
    preflights: dict[Variant, Preflight] = field(default_factory=dict)
    _outcomes: dict[Trial, Outcome] = field(default_factory=dict)
    _vetted: set[object] = field(default_factory=set)
    _logits_checked: set[Variant] = field(default_factory=set)
    _unfit: set[Variant] = field(default_factory=set)

    @cached_property
    def trunks(self) -> Trunks:
        return Trunks(self.study)

    @property
    def known_trials(self) -> list[Trial]:
        return list(self._outcomes)

    def check_all(self) -> None:
        """Refuse now what any listed run would refuse later."""
        for cell in self.study.cells:
            self.preflight(cell)
        for rung in self.study.rungs.values():
            for cells in rung.values():
                self._check_held_out(cells)
                self._remark_on(cells[0], rung[self.study.file.baseline][0])
                for cell in cells:
                    tuning = self.study.tuning_trials(cell) if len(cells) > 1 else []
                    for trial in [*tuning, *self.study.trials(cell)]:
                        self.of(trial)

    def of(self, trial: Trial) -> Outcome:
        if trial not in self._outcomes:
            remedy = "or rename the arm, or choose another --out"
            outcome = _read(trial, self.study.file.test_set)
            _check_files(trial, outcome)
            preflight = self.preflight(trial.cell)
            preflight.check_folder(trial.folder, trial.seed, remedy, or_its_branch=True)
            changed = self._check_code(trial, remedy)
            self._outcomes[trial] = replace(outcome, changed_since=changed)
        return self._outcomes[trial]

    def can_run(self, cell: Variant) -> bool:
        """For a point that the user did not list, which their own code may well refuse."""
        if cell not in self.preflights and cell not in self._unfit:
            self._unfit.add(cell)
            with suppress(Exception):
                self.preflight(cell)
        return cell in self.preflights

    def enter(self, trial: Trial, *, was_stopped: bool) -> Outcome:
        """Take in a run whose process has ended."""
        self._check_ended(trial)
        outcome = _read(trial, self.study.file.test_set)
        is_crash = outcome.is_awaited and not was_stopped
        self._outcomes[trial] = Outcome("crashed") if is_crash else outcome
        return self._outcomes[trial]

    def preflight(self, cell: Variant) -> Preflight:
        if cell not in self.preflights:
            try:
                preflight = Preflight(cell.recipe, self.datasets, self.ranks, is_dry=self.is_dry)
                self._vet(cell)
                if not self.is_dry:
                    _ = preflight.record  # of the code as it is now, and not hours later
            except UserError as error:
                raise UserError(f"Arm {cell.name}: {error}") from error
            self.preflights[cell] = preflight
        return self.preflights[cell]

    def _check_code(self, trial: Trial, remedy: str) -> list[str]:
        """Returns the files that have changed since the run, if the user accepts that."""
        is_first = trial.cell not in self._logits_checked  # the others were checked against it
        change = self.preflights[trial.cell].code_change(trial.folder, check_logits=is_first)
        if not change:
            if trial.folder.checkpoints():
                self._logits_checked.add(trial.cell)
            return []
        if not self.accept_code_change and change.difference.key not in self.accepted_changes:
            raise change.refusal(self.datasets, remedy)
        self.accepted_changes.add(change.difference.key)
        return change.difference.names

    def _check_held_out(self, cells: list[Variant]) -> None:
        """An arm needs a test loss, and the points of its grid the same validation loss."""
        found = [(data, cell.config) for cell in cells if (data := self.preflights[cell].data)]
        validations = {_tokens(data, data.validation, config) for data, config in found}
        if not all(data.test for data, _ in found) and (
            len(cells) > 1 or not self.study.file.test_set
        ):
            raise UserError(
                f"Arm {cells[0].arm}: its dataset holds nothing out, so it cannot be tuned or "
                "tested. Prepare it with a --validation-fraction, or name a `test_set` and no grid."
            )
        if len(validations) > 1:
            raise UserError(
                f"Arm {cells[0].arm}: its grid's points have different tokens or contexts to be "
                "validated on, so none can be chosen. Make them arms, and name a `test_set`."
            )

    def _remark_on(self, cell: Variant, baseline: Variant) -> None:
        """Before any money is spent."""
        if cell.remark:
            say(f"Arm {cell.name}: {cell.remark}.")
        for effect in side_effects(cell, baseline) if own_kinds(cell.config) else ():
            say(f"Arm {cell.name}: {effect}.")
        test_set = self.study.file.test_set
        found = [(data, c.config) for c in (cell, baseline) if (data := self.preflights[c].data)]
        tests = {
            config.model.context_length if test_set else _tokens(data, data.test, config)
            for data, config in found
        }
        if len(tests) > 1:
            say(
                f"Arm {cell.name} will get no verdict, as its test tokens or its context are not "
                "the baseline's. For arms of different data, name a `test_set`."
            )

    def _vet(self, cell: Variant) -> None:
        config, train = cell.config, cell.config.train
        if train.branch_from:
            raise UserError(
                "a branch keeps its parent's seed, so its runs would be no replicates. Use a "
                "`ladder` over budgets, or train.init_from."
            )
        # For shipped parts, only the model and the schedule are tried.
        settings = train if own_kinds(config) else (train.schedule, train.init_from)
        parts = (config.model, settings, cell.recipe.code.digest)
        if parts not in self._vetted:
            check_parts(cell.recipe)
            for remark in warnings_on_parts(config):
                say(f"Arm {cell.name}: {remark}")
            if train.init_from:
                cell.recipe.initial_model()
            self._vetted.add(parts)
        if self.study.looks.last > 1 and not _depends_on_the_seed(config):
            raise UserError(
                "every seed would start from the same weights and read the same batches, so its "
                "runs would be no replicates. Set data.shuffle to true."
            )

    def _check_ended(self, trial: Trial) -> None:
        """An edit to gptlab, a library, the data or the starting weights does reach a run."""
        if not (ended := trial.folder.report() or newest_manifest(trial.folder)):
            return
        preflight = self.preflights[trial.cell]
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


def _tokens(data: TokenData, held_out: HeldOut | None, config: Config) -> object:
    """Equal for losses that can be compared."""
    return data.checksums["validation"], held_out and held_out.part, config.model.context_length


def _read(trial: Trial, test_set: str | None) -> Outcome:
    if not (report := trial.folder.report()):
        return Outcome("pending")
    status = report.status if report.settles(trial.cell.config) else "stopped"
    loss = report.test_losses.get(test_set) if test_set else report.test_loss
    return Outcome(status, report.val_loss, loss if status == "completed" else None, report)


def _check_files(trial: Trial, outcome: Outcome) -> None:
    """Refuse a run that would cover somebody's own files."""
    foreign = []
    # Only we write out every setting, in this order. The log belongs to that file.
    if not WHOLE_CONFIG.fullmatch(files.head(trial.config_file)):
        foreign.append(trial.config_file)
        foreign += [trial.log_file] if files.head(trial.log_file) else []
    if outcome.is_awaited:
        trial.folder.check_is_ours("choose another --out")
    for name, content in trial.cell.recipe.code.files.items():
        if files.head(trial.code_folder / name, len(content) + 1) != content:
            foreign.append(trial.code_folder / name)
    files.refuse_foreign(filter(os.path.lexists, foreign), "choose another --out")


def _depends_on_the_seed(config: Config) -> bool:
    """By more than a nudge, whose effect is only rounding."""
    if config.data.shuffle or config.model.drop_rate:
        return True
    if config.train.init_from:
        return False
    one, other = (build_model(tiny_config(config.model), seed).parameters() for seed in (0, 1))
    return not all(map(torch.equal, one, other))
