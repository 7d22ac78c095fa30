"""What of a run's records may leave the machine."""

from pathlib import Path
from typing import TypeVar

from gpt.config import DataConfig
from gpt.config.schema import WandbConfig
from gpt.hub_client import HUB_ID
from gpt.inference.foreign import CONFIG_FILES
from gpt.records.report import LOCAL_DATASET, LOCAL_MODEL, Experiment

Record = TypeVar("Record", bound=Experiment)


def without_private(record: Record) -> Record:
    """A copy without paths, accounts or private repos. A path can look just like a Hub id."""
    dataset, start = record.config.data.dataset, record.config.train.init_from
    is_plain_name = Path(dataset).name == dataset
    if not is_plain_name and dataset not in (record.hub_dataset, DataConfig().dataset):
        dataset = LOCAL_DATASET
    config = record.config.updated(
        data={"dataset": dataset},
        train={"init_from": start if not start or _is_public_model(start) else LOCAL_MODEL},
        wandb=dict(WandbConfig()),
    )
    origin = dataset if dataset == record.hub_dataset else None
    return record.model_copy(update={"config": config, "hub_dataset": origin})


def _is_public_model(name: str) -> bool:
    """It was fetched from the Hub, where anybody can see it. Without an answer, it is private."""
    from huggingface_hub import HfApi, try_to_load_from_cache

    if not HUB_ID.fullmatch(name) or Path(name).exists():
        return False
    try:
        cached = (try_to_load_from_cache(name, file) for file in CONFIG_FILES)
        is_fetched = any(isinstance(path, str) for path in cached)
        return is_fetched and not HfApi().model_info(name, token=False, timeout=10).private
    except Exception:  # the client passes on whatever its HTTP library raises
        return False
