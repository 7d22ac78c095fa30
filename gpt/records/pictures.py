"""Tell the pictures that gptlab drew from a user's own pictures of the same name."""

import os
from collections.abc import Iterable
from pathlib import Path

from gpt import files
from gpt.records.markdown import is_sealed
from gpt.records.older_formats import is_format_1_picture

METADATA = {"Software": "gptlab"}
RUN_PICTURES = ("loss.png", "grad_norm.png", "learning_rate.png", "probes.png", "parts.png")


def foreign_pictures(folder: Path, names: Iterable[str], page: str) -> list[Path]:
    """The pictures that exist and are not ours. `page` is our report in `folder`, or empty."""

    def is_ours(name: str) -> bool:
        if name.endswith(".svg"):  # an SVG keeps its metadata when it is edited, so it has a seal
            return is_sealed(files.head(folder / name, 2**26).decode(errors="replace"))
        first_bytes = files.head(folder / name, 200)
        return b"Software\0gptlab" in first_bytes or is_format_1_picture(name, first_bytes, page)

    return [folder / name for name in names if os.path.lexists(folder / name) and not is_ours(name)]
