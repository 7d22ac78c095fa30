"""Recognize the ids of Hugging Face Hub repos, and explain the Hub's errors."""

import re
from pathlib import Path
from typing import Any

from gpt.errors import first_line

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).parent.is_dir()


def hub_status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if the Hub answered at all."""
    cause = _http_error(error)
    return cause.response.status_code if cause else None


def hub_reason(error: BaseException) -> str:
    """The server's own message if there is one, which says more than the client's first line."""
    cause = _http_error(error)
    if not cause:
        return first_line(error)
    status = f"HTTP {cause.response.status_code}"
    message = " ".join((cause.server_message or "").split()).rstrip(".")[:300]
    return f"{status}: {message}" if message else status


def _http_error(error: BaseException | None) -> Any:
    from huggingface_hub.errors import HfHubHTTPError

    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error
