"""Turn the SOURCE arguments of `gptlab prepare` into a list of sources, in a fixed order."""

import glob
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gpt.console import say
from gpt.data.documents import (
    Document,
    ReadOptions,
    Source,
    as_document,
    find_column,
    format_of,
    read_documents,
)
from gpt.data.download import TIMEOUT_SECONDS
from gpt.errors import UserError
from gpt.hub_client import hub_reason, is_hub_id

# Passed over, with a message, when they turn up inside a folder.
NOT_TEXT = re.compile(
    r"\.(png|jpe?g|gif|webp|ico|heic|pdf|docx?|xlsx?|pptx?|od[tsp]|zip|tar|tgz|7z|mp[34]|mov|wav"
    r"|ttf|woff2?|pyc|so|db|bin|npy|pt|safetensors)"
)


@dataclass(frozen=True)
class HubOptions:
    subset: str | None = None
    split: str = "train"
    revision: str | None = None


def find_sources(
    names: Iterable[str], out: Path, options: ReadOptions, hub: HubOptions
) -> list[Source]:
    sources: dict[object, Source] = {}  # a file that is named twice is read once
    for name in names:
        # PTH207: Path.glob takes no absolute pattern.
        matches = [name] if Path(name).exists() else glob.glob(name, recursive=True)  # noqa: PTH207
        if matches:
            for path in _files(sorted(map(Path, matches)), out.resolve()):
                sources.setdefault(path.resolve(), _file_source(path, options))
        elif is_hub_id(name):
            sources |= {shard.name: shard for shard in _hub_shards(name, options, hub)}
        else:
            raise UserError(f"{name} matches no file or folder, and is not a Hub id (user/name).")
    return list(sources.values())


def _files(paths: list[Path], out: Path) -> list[Path]:
    """Folders are searched in depth, leaving out hidden files and our own output."""
    found, passed_over, seen = [], [], {out}

    def search(folder: Path) -> None:
        seen.add(folder.resolve())
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.resolve() in seen:
                continue
            if path.is_dir():
                search(path)
            elif path.is_file() and not NOT_TEXT.fullmatch(format_of(path)):
                found.append(path)
            else:
                passed_over.append(path)

    for path in paths:
        if path.is_dir():
            search(path)
        else:
            found.append(path)
    if passed_over:
        say(f"Files left out as not text: {len(passed_over)}, such as {passed_over[0]}")
    return found


def _file_source(path: Path, options: ReadOptions) -> Source:
    stat = path.stat()
    version = f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns} {options}"
    # The name goes into the dataset's record, which may be shared, so it has no folders.
    return Source(path.name, partial(read_documents, path, options), version)


def _hub_shards(repo: str, options: ReadOptions, hub: HubOptions) -> list[Source]:
    """A source for each of the dataset's files, so that a job continues without those it has."""
    import datasets
    from huggingface_hub import HfApi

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
                where = f"{name}, row {number}"
                yield as_document(row[find_column(row, options.text_column, where)], where)
        except UserError:
            raise
        except Exception as error:
            raise failure(error) from error

    try:
        commit = HfApi().dataset_info(repo, revision=hub.revision, timeout=TIMEOUT_SECONDS).sha
        stream = datasets.load_dataset(
            repo, hub.subset, split=hub.split, revision=commit, streaming=True
        )
    except Exception as error:  # `datasets` has no common base for its errors
        raise failure(error) from error
    label = f"{repo}@{commit} {hub.subset or 'default'}/{hub.split}"
    names = [f"{label} {i + 1}/{stream.num_shards}" for i in range(stream.num_shards)]
    return [Source(name, partial(documents, i, name), str(options)) for i, name in enumerate(names)]
