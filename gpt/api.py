"""The commands as functions. They raise UserError where a command prints a message."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpt.config import Config
from gpt.config.loading import (
    Setting,
    build_config,
    flatten,
    override_settings,
    read_settings,
    tree_settings,
)
from gpt.config.shipped import STUDIES, name_of
from gpt.data.prepare.documents import ReadOptions
from gpt.errors import UserError
from gpt.files import check_name
from gpt.inference.loading import LoadedModel, load_model
from gpt.parts.notebook.patches import refuse_patches_to_shipped_parts
from gpt.records.report import RunReport
from gpt.records.run_folder import RunFolder
from gpt.study import run as study_run
from gpt.study.design import load_study
from gpt.study.results import StudyResult
from gpt.subprocesses import safe_path
from gpt.training import run
from gpt.training.devices.global_settings import own_settings
from gpt.training.devices.world import join_world
from gpt.training.evaluate import Evaluation, evaluate_model
from gpt.training.signals import passing_signals_on

Location = str | Path
Overrides = Mapping[str, Any] | Iterable[str] | None

_one_call_at_a_time = threading.RLock()


def train(
    config: Location | Mapping[str, Any] | Config,
    datasets: Location,
    *,
    run_dir: Location | None = None,
    overrides: Overrides = None,
    stop_after: int | None = None,
    trust_code: bool = False,
    accept_code_change: bool = False,
) -> RunReport:
    """Train a model, or resume its training. A run that diverges says so in its `status`."""
    if isinstance(config, str | Path):
        settings = read_settings(config)
        run_dir = run_dir or Path("runs", name_of(str(config)))
    else:
        tree = config.model_dump(exclude_unset=True) if isinstance(config, Config) else config
        settings = tree_settings(tree, "The config")
    if run_dir is None:
        raise UserError("A config that is not a file has no name for its run. Give a run_dir.")
    settings += _settings(overrides)
    folder = RunFolder(Path(run_dir))
    check_name(folder.path)
    with _call(), join_world(build_config(settings).train) as world:
        return run.train(
            settings,
            Path(datasets),
            folder,
            world,
            stop_after=stop_after,
            trust_code=trust_code,
            accept_code_change=accept_code_change,
        )


def load(model: Location, *, trust_code: bool = False) -> LoadedModel:
    """Open a run, a checkpoint, an export or a Hub model, on the CPU and in evaluation mode."""
    with _call():
        return load_model(model, trust_code=trust_code)


def evaluate(
    model: Location | LoadedModel,
    dataset: Location,
    *,
    start: int | None = None,
    tokens: int | None = None,
    like: Location | None = None,
    device: str = "auto",
    precision: str | None = None,
    trust_code: bool = False,
    **reading: Any,
) -> Evaluation:
    """Measure a model's loss on a dataset's held-out tokens or on text, as `gptlab eval` does."""
    loaded = model if isinstance(model, LoadedModel) else load(model, trust_code=trust_code)
    with _call():
        original_device = loaded.model.device
        try:
            return evaluate_model(
                loaded,
                [str(dataset)],
                ReadOptions(**reading),
                like=Path(like) if like else None,
                start=start,
                tokens=tokens,
                device=device,
                precision=precision,
            )
        finally:
            loaded.model.to(original_device)


def run_study(
    study: Location,
    datasets: Location,
    *,
    out: Location | None = None,
    overrides: Overrides = None,
    nproc_per_node: int = 1,
    parallel: int = 1,
    trust_code: bool = False,
    accept_code_change: bool = False,
) -> StudyResult:
    """Run a study, or resume it. The result's `is_finished` is false if a run crashed."""
    folder = Path(out) if out else Path("studies", name_of(str(study), STUDIES))
    check_name(folder)
    with _call():
        refuse_patches_to_shipped_parts()
        design = load_study(str(study), folder, _settings(overrides), trust_code=trust_code)
        return study_run.run_study(
            design, Path(datasets), nproc_per_node, parallel, accept_code_change
        )


@contextmanager
def _call() -> Iterator[None]:
    """Threads take turns, because they share the random generators and torch's settings."""
    with _one_call_at_a_time, passing_signals_on(), own_settings(), safe_path():
        yield


def _settings(overrides: Overrides) -> list[Setting]:
    if isinstance(overrides, Mapping):
        return flatten(overrides, "overrides")
    if isinstance(overrides, str):
        overrides = [overrides]
    return list(override_settings(overrides or (), "overrides"))
