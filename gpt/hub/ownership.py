"""Which files of an export, in a folder or on the Hub, are still as gptlab wrote them."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpt import files
from gpt.hub.architectures import CODE_FILE
from gpt.hub.card import CARD_FILES, README
from gpt.inference.foreign import EXPORT_FORMAT, EXPORT_KEY
from gpt.parts.extract import PARTS_FILE

CONFIG_FILE = "config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
EXPORT_FILES = (
    CONFIG_FILE,
    "generation_config.json",
    "model.safetensors",
    CODE_FILE,
    PARTS_FILE,
    *CARD_FILES,
    *TOKENIZER_FILES,
)
# Format 1 kept no checksums, so its card is known by its outline.
FORMAT_1_CARD = re.compile(
    r"---\n(.+\n)+?---\n\n# .*\n\nA language model of .* safety tuning\.\n\n```python\n(.*\n){6}```"
    r"\n\n## Training\n\n(Converted from .*\n|(\|.*\n)+\n(!\[Loss\].*\n\n)?To reproduce it.*\n\n"
    r"```sh\n.*\n```\n)\n```yaml\n([^`\n]+\n)+```\n"
)


def sign(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """config.json's settings, with their own checksum and those of the folder's files."""
    checksums = {path.name: files.checksum(path) for path in sorted(folder.iterdir())}
    checksums[CONFIG_FILE] = _settings_checksum(settings)
    return settings | {EXPORT_KEY: settings[EXPORT_KEY] | {"sha256": checksums}}


def our_files(
    present: set[str], fetch: Callable[[str], Path], checksum: Callable[[str], str]
) -> list[str]:
    """The files in `present` that match the checksums in config.json, with config.json first."""
    settings = files.peek_json(fetch(CONFIG_FILE)) if CONFIG_FILE in present else {}
    note = settings.get(EXPORT_KEY)
    # transformers keeps our key when it saves a model that was trained on, and adds its own.
    if not isinstance(note, dict) or "transformers_version" in settings:
        return []
    names = [name for name in EXPORT_FILES if name in present]
    if note.get("format") == 1:
        card = files.head(fetch(README)).decode(errors="replace") if README in present else ""
        return [name for name in names if name != README or FORMAT_1_CARD.fullmatch(card)]
    recorded = note.get("sha256")
    if note.get("format") != EXPORT_FORMAT or not isinstance(recorded, dict):
        return []

    def current(name: str) -> str:
        return _settings_checksum(settings) if name == CONFIG_FILE else checksum(name)

    return [name for name in names if name in recorded and recorded[name] == current(name)]


def _settings_checksum(settings: dict[str, Any]) -> str:
    own = {key: value for key, value in settings.items() if key != EXPORT_KEY}
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()
