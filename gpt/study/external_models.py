"""Models that are no runs, in a table beside runs: measured on those runs' test."""

from dataclasses import dataclass
from pathlib import Path

from gpt.console import say
from gpt.data.dataset_folder import VALIDATION_FILE
from gpt.data.prepare.documents import ReadOptions
from gpt.errors import UserError
from gpt.hub_client import is_hub_id
from gpt.inference.foreign import CONFIG_FILES
from gpt.inference.loading import LoadedModel
from gpt.inference.measurements import MeasurementCache, test_key
from gpt.records.checkpoint import MANIFEST_FILE
from gpt.records.report import RunReport
from gpt.records.scores import Score
from gpt.training.evaluate import evaluate_model, own_precision


@dataclass(frozen=True)
class ExternalModel:
    test_loss: float | None
    scores: list[Score]
    tokens: int | None


def is_model(path: Path) -> bool:
    if not path.exists():
        return is_hub_id(str(path))
    return any((path / name).is_file() for name in (*CONFIG_FILES, MANIFEST_FILE))


def measure(
    name: str, loaded: LoadedModel, like: RunReport | None, datasets: Path
) -> ExternalModel:
    loss, run, cache = None, loaded.run, MeasurementCache(loaded)
    try:
        loss = _loss(cache, like, datasets)
    except UserError as error:
        say(f"{name} gets no test loss. {error}")
    return ExternalModel(loss, cache.known_scores(), run.total_tokens if run else None)


def _loss(cache: MeasurementCache, like: RunReport | None, datasets: Path) -> float:
    if not like:
        raise UserError("Name a finished run too, whose test it can take.")
    data = like.config.data
    start = data.test.start if data.test else 0
    key = test_key(like, start, like.test_tokens or 0, own_precision(cache.loaded))
    if (loss := cache.read().losses.get(key)) is not None:
        return loss
    if not (path := datasets / next(iter(data.weights)) / VALIDATION_FILE).exists():
        raise UserError(f"{path} is not there. Name the folder of datasets with --datasets.")
    return evaluate_model(
        cache.loaded, [str(path)], ReadOptions(), like=like, cache=cache
    ).test_loss
