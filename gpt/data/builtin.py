"""Real text that ships with Python: its documentation topics and its standard library's source."""

import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

from gpt.console import say
from gpt.data.documents import Document, Source
from gpt.data.prepare import prepare
from gpt.data.tokenizer import load_tokenizer

BUILTIN_DATASETS = {"builtin-bytes": "bytes", "builtin-gpt2": "gpt2"}

# Long modules are split, so that both halves of the validation file are a fair sample.
LINES_PER_DOCUMENT = 100
PACKAGES = ("asyncio", "email", "http", "importlib", "json", "logging", "multiprocessing", "xml")


def prepare_builtin(tokenizer: str, folder: Path) -> None:
    say(f"Preparing {folder} from Python's own documentation and source")
    source = Source("Python's documentation topics and standard library", _documents)
    prepare([source], folder, load_tokenizer(tokenizer), validation_fraction=0.04)


def _documents() -> Iterator[Document]:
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
    for part in sorted(parts, key=lambda part: zlib.crc32(part.encode())):
        yield [part]
