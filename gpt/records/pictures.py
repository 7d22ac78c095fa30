"""Tell the pictures that gptlab drew from a user's own of the same name."""

import os
from collections.abc import Iterable
from pathlib import Path

from gpt import files
from gpt.records.markdown import is_sealed

METADATA = {"Software": "gptlab"}
FORMAT_1_RESOLUTION = b"pHYs" + (5118).to_bytes(4)  # 130 dpi, in dots per metre
RUN_PICTURES = ("loss.png", "grad_norm.png", "learning_rate.png", "probes.png", "parts.png")


def foreign_pictures(folder: Path, names: Iterable[str], page: str) -> list[Path]:
    """Ours say so. Those of format 1 have our resolution, and our `page` beside them shows them."""

    def is_ours(name: str) -> bool:
        if name.endswith(".svg"):  # which people edit, and which keeps its metadata then
            return is_sealed(files.head(folder / name, 2**26).decode(errors="replace"))
        start = files.head(folder / name, 200)
        is_shown = f"]({name})" in page and FORMAT_1_RESOLUTION in start
        return is_shown or b"Software\0gptlab" in start

    return [folder / n for n in names if os.path.lexists(folder / n) and not is_ours(n)]
