"""What every caller of the Hugging Face Hub needs: its repos' names, and its refusals."""

import re
from pathlib import Path
from typing import Any

from gpt.errors import first_line

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).parent.is_dir()


def hub_status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if the Hub answered at all."""
    refusal = _refusal(error)
    return refusal.response.status_code if refusal else None


def hub_reason(error: BaseException) -> str:
    """The Hub's own words where there are any. The client's first line rarely has them."""
    if refusal := _refusal(error):
        words = " ".join((refusal.server_message or "").split()).rstrip(".")[:300]
        return ": ".join(filter(None, [f"HTTP {refusal.response.status_code}", words]))
    return first_line(error)


def _refusal(error: BaseException | None) -> Any:
    from huggingface_hub.errors import HfHubHTTPError

    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error
