"""A branch: its parent from a checkpoint on, with another budget, rates or schedule."""

from dataclasses import replace

from gpt.config import Config
from gpt.config.loading import Setting, flatten
from gpt.config.schema import BRANCH_KEYS, RATE_KEYS
from gpt.errors import UserError
from gpt.optim.schedule import Schedule
from gpt.records.checkpoint import METRICS_FILE
from gpt.records.metrics import read_metrics
from gpt.records.run_record import RunRecord
from gpt.training.parents import Checkpoint

# The ranks are set up before a parent is read, and the rest is about the parent's own folder.
NOT_INHERITED = {"device", "precision", "deterministic", "collective_timeout", "keep_steps"}


def inherited_settings(parent: Config, name: str) -> list[Setting]:
    """They go before the branch's own."""
    train = NOT_INHERITED | {"warmup_steps"}
    return flatten(
        parent.model_dump(exclude={"wandb": True, "imports": True, "train": train}), name
    )


def with_parents_warmup(config: Config, parent: Config) -> Config:
    """A share of a larger budget would start the rise again."""
    train, plan = config.train, Schedule.of(config)
    steps = replace(plan, train=parent.train, budget=int(parent.train.tokens)).warmup_steps
    if train.warmup_steps is not None or train.warmup_fraction != parent.train.warmup_fraction:
        return config
    if steps == plan.warmup_steps and parent.train.warmup_steps is None:
        return config
    return config.model_copy(update={"train": train.model_copy(update={"warmup_steps": steps})})


def check_branch(branch: RunRecord, parent: Checkpoint) -> list[str]:
    """Refuse one that differs in more than it may. Returns remarks."""
    theirs, plan, step = parent.manifest.config, Schedule.of(branch.config), parent.manifest.step
    if plan.steps <= step:
        raise UserError(
            f"{parent.path} is at step {step:,}, and this run ends at step {plan.steps:,}. Raise "
            "train.tokens, which counts the parent's too, or branch from an earlier checkpoint."
        )
    rates = {key: getattr(theirs.train, key) for key in RATE_KEYS}
    record = branch.code and branch.code.model_copy()
    if record:
        record.options = {k: v for k, v in record.options.items() if "train.schedule" not in k}
    undone = {key: getattr(theirs.train, key) for key in (*BRANCH_KEYS, "branch_from")}
    slices = {key: getattr(theirs.data, key) for key in ("validation", "test")}
    config = branch.config.updated(train=undone, data=slices)
    alike = branch.model_copy(update={"config": config, "code": record, "start": None})
    if changes := alike.changes_from(parent.manifest):
        raise UserError(
            f"A branch may change the budget, the rates and the schedule, but from {parent.path}: "
            f"{'; '.join(changes)}. Change that back, or use train.init_from, which starts a new "
            "optimizer."
        )
    past = read_metrics(parent.path / METRICS_FILE)
    peak = branch.config.train.learning_rate
    has_same_rates = all(getattr(branch.config.train, key) == rate for key, rate in rates.items())
    if all(has_same_rates and m.learning_rate == peak * plan.lr_factor(m.step) for m in past):
        return []
    return [
        f"Up to step {step:,} the parent's rates were not this schedule's, so the branch is not "
        "the run that this config would make from the start."
    ]
