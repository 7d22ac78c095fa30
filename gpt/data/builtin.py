"""Real text that ships with Python: its documentation topics and its standard library's source."""

import sysconfig
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from gpt.console import say
from gpt.data.dataset_folder import new_dataset
from gpt.data.tokenizer import Tokenizer, load_tokenizer

BUILTIN_DATASETS = {"builtin-bytes": "bytes", "builtin-gpt2": "gpt2"}

# Long modules are split, so that both halves of the validation file are a fair sample.
LINES_PER_DOCUMENT = 100
VALIDATION_FRACTION = 0.04
PACKAGES = ("asyncio", "email", "http", "importlib", "json", "logging", "multiprocessing", "xml")


def prepare_builtin(tokenizer: str, folder: Path) -> None:
    say(f"Preparing {folder} from Python's own documentation and source")
    write_fixed(_documents(), folder, load_tokenizer(tokenizer), VALIDATION_FRACTION)


def write_fixed(texts: list[str], folder: Path, tokenizer: Tokenizer, fraction: float) -> None:
    """Write a dataset with a split that stays the same in every release, unlike that of `prepare`.

    Each machine makes the built-in datasets for itself, and a run needs the same tokens on all.
    """
    end = np.uint16(tokenizer.end_of_text)
    documents = [np.append(tokenizer.encode(text), end).tobytes() for text in texts if text.strip()]
    groups = [zlib.crc32(document) % 2**20 for document in documents]
    sizes = Counter[int]()
    for group, document in zip(groups, documents):
        sizes[group] += len(document)
    held = set()
    room = fraction * sizes.total()
    for group, size in sorted(sizes.items()):
        if size <= room:
            held.add(group)
            room -= size
    with new_dataset(folder, tokenizer.name) as dataset:
        for group, document in zip(groups, documents):
            (dataset.validation if group in held else dataset.train).write(document)
        dataset.record |= {"documents": len(documents), "validation_fraction": fraction}


def _documents() -> list[str]:
    from pydoc_data.topics import topics

    library = Path(sysconfig.get_path("stdlib"))
    # Modules with a leading underscore include one that describes this machine's build.
    patterns = ["[a-z]*.py", *(f"{package}/**/*.py" for package in PACKAGES)]
    modules = sorted(path for pattern in patterns for path in library.glob(pattern))
    texts = [*topics.values(), *(path.read_text("utf-8") for path in modules)]
    parts = [
        "".join(lines[start : start + LINES_PER_DOCUMENT])
        for lines in (text.splitlines(keepends=True) for text in texts)
        for start in range(0, len(lines), LINES_PER_DOCUMENT)
    ]
    return sorted(parts, key=lambda part: zlib.crc32(part.encode()))
