"""What of a run's records may leave the machine."""

from pathlib import Path
from typing import TypeVar

from gpt.config import DataConfig
from gpt.config.schema import WandbConfig
from gpt.hub_client import HUB_ID
from gpt.inference.foreign import CONFIG_FILES
from gpt.records.experiment import LOCAL_DATASET, LOCAL_MODEL, Experiment
from gpt.records.report import RunReport

Record = TypeVar("Record", bound=Experiment)


def without_private(record: Record) -> Record:
    """A copy without paths, accounts or private repos. A path can look just like a Hub id."""
    data, train = record.config.data, record.config.train
    parents = {"init_from": train.init_from, "branch_from": train.branch_from}

    def is_public(name: str) -> bool:
        return Path(name).name == name or name in (*record.hub_datasets, DataConfig().dataset)

    names = {
        name: name if is_public(name) else LOCAL_DATASET + (f"-{number}" if number > 1 else "")
        for number, name in enumerate(data.weights, 1)
    }
    tests = list(filter(is_public, data.test_sets))
    config = record.config.updated(
        data={"dataset": {names[n]: w for n, w in data.weights.items()}, "test_sets": tests},
        train={
            key: LOCAL_MODEL for key, name in parents.items() if name and not _is_public_model(name)
        },
        wandb=dict(WandbConfig()),
    )
    changes = {
        "config": config,
        "hub_datasets": [name for name in record.hub_datasets if name in (*names, *tests)],
        "test_checksums": {n: c for n, c in record.test_checksums.items() if n in tests},
    }
    if isinstance(record, RunReport):
        changes["test_losses"] = {n: loss for n, loss in record.test_losses.items() if n in tests}
        changes["datasets"] = {
            names[name]: drawn for name, drawn in zip(names, record.datasets.values())
        }
    return record.model_copy(update=changes)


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
