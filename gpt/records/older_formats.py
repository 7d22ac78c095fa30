"""Read stored records, and know how those of earlier releases differ from today's.

No format has renamed or removed a field, so an older record only lacks some. Each of those fields
has a default, and the code that reads one must accept that default.

Format 1 has no `checksums`, `code`, `start`, `active_parameters` or `microbatch_size`. Its token
files are therefore compared by their fingerprints alone, and its code is not compared at all. Its
pages have no seal and its pictures no metadata, so the functions below recognize them.

Before format 3, checkpoints have no `precision`, and reports have no `test_precision` because it
was always the same as `precision`.

Before format 4, `code` has no `own_digest` or `package_digest`, and there are no `code_changes`.

tests/stored/ has a sample of each format.
"""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from gpt import files
from gpt.config import Config
from gpt.config.loading import read_stored
from gpt.errors import check_format

# Before checkpoints recorded their precision, `auto` on a CPU always meant fp32.
UNRECORDED_PRECISION = "fp32"
# The PNG chunk for 130 dpi, which it stores as dots per metre.
FORMAT_1_RESOLUTION = b"pHYs" + (5118).to_bytes(4)

Record = TypeVar("Record", bound=BaseModel)


def read_record(path: Path, kind: type[Record], supported_format: int) -> Record:
    """Raises ValueError for a damaged record, and UserError for one from a later release."""
    values = files.parse_json(path.read_bytes())
    if isinstance(values.get("format"), int):
        check_format(path, values["format"], supported_format)
    if isinstance(values.get("config"), dict):
        read_stored(Config, values["config"], path)  # an unknown setting gets a message of its own
    return kind.model_validate(values)


def is_format_1_page(page: str, last_line: str) -> bool:
    """Whether gptlab wrote a Markdown page that has no seal."""
    return page.endswith(last_line + "\n")


def is_format_1_picture(name: str, first_bytes: bytes, page: str) -> bool:
    """Whether gptlab drew a PNG without metadata: it has our resolution, and our page shows it."""
    return FORMAT_1_RESOLUTION in first_bytes and f"]({name})" in page
