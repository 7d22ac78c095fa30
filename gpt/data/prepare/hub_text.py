"""Stream the text of a Hub dataset."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from gpt.data.download import TIMEOUT_SECONDS
from gpt.data.prepare.documents import Document, ReadOptions, Source, record_document
from gpt.errors import UserError
from gpt.hub_client import hub_reason


def hub_shards(repo: str, options: ReadOptions) -> list[Source]:
    """One source for each file of the dataset, so that a resumed job skips the finished files."""
    import datasets
    from huggingface_hub import HfApi

    split = options.split or "train"

    def failure(error: Exception) -> UserError:
        return UserError(
            f"{repo} is not a local path, and reading it from the Hub failed "
            f"({hub_reason(error)}). Check the name, --subset, --split, --revision, the network "
            "and, for a private dataset, `hf auth login`. Then run the same command again."
        )

    def documents(index: int, name: str) -> Iterator[Document]:
        try:
            rows: Any = stream.shard(stream.num_shards, index)
            for number, row in enumerate(rows, 1):
                yield record_document(row, options, f"{name}, row {number}")
        except UserError:
            raise
        except Exception as error:
            raise failure(error) from error

    try:
        commit = HfApi().dataset_info(repo, revision=options.revision, timeout=TIMEOUT_SECONDS).sha
        stream = datasets.load_dataset(
            repo, options.subset, split=split, revision=commit, streaming=True
        )
    except Exception as error:  # `datasets` has no common base for its errors
        raise failure(error) from error
    label = f"{repo}@{commit} {options.subset or 'default'}/{split}"
    names = [f"{label} {i + 1}/{stream.num_shards}" for i in range(stream.num_shards)]
    return [Source(name, partial(documents, i, name), str(options)) for i, name in enumerate(names)]
