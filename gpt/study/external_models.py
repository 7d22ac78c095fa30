"""Measure a model that is not a run on a run's test, so that both can go in one table."""

from pathlib import Path

from gpt.data.dataset_folder import VALIDATION_FILE
from gpt.data.prepare.documents import ReadOptions
from gpt.errors import UserError
from gpt.hub_client import is_hub_id
from gpt.inference.foreign import CONFIG_FILES
from gpt.inference.measurements import MeasurementCache, test_key
from gpt.records.checkpoint import MANIFEST_FILE
from gpt.records.report import RunReport
from gpt.training.evaluate import evaluate_model, own_precision


def is_model(path: Path) -> bool:
    if not path.exists():
        return is_hub_id(str(path))
    return any((path / name).is_file() for name in (*CONFIG_FILES, MANIFEST_FILE))


def loss_on_test_of(run: RunReport | None, cache: MeasurementCache, datasets: Path) -> float:
    if not run:
        raise UserError("Name a finished run too, whose test it can take.")
    data = run.config.data
    start = data.test.start if data.test else 0
    key = test_key(run, start, run.test_tokens or 0, own_precision(cache.loaded))
    known_losses = cache.read().losses
    if key in known_losses:
        return known_losses[key]
    path = datasets / next(iter(data.weights)) / VALIDATION_FILE
    if not path.exists():
        raise UserError(f"{path} is not there. Name the folder of datasets with --datasets.")
    return evaluate_model(cache.loaded, [str(path)], ReadOptions(), like=run, cache=cache).test_loss
