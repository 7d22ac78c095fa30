"""Code that comes with a model or a run is run only if this user has trained with it here."""

from contextlib import suppress
from pathlib import Path

from gpt import files
from gpt.errors import UserError
from gpt.parts.code import Code


def remember(code: Code) -> None:
    with suppress(OSError):  # without a cache, --trust-code is needed
        for checksum in code.checksums.values():
            _mark(checksum).parent.mkdir(parents=True, exist_ok=True)
            _mark(checksum).touch()


def unknown_files(code: Code) -> list[str]:
    return [code.origins[name] for name, sha in code.checksums.items() if not _mark(sha).exists()]


def check_trusted(code: Code, source: object) -> None:
    unknown = unknown_files(code)
    if unknown:
        raise UserError(
            f"{source} comes with code that you have not trained with on this machine: "
            f"{', '.join(unknown)}. Read it, and add --trust-code (trust_code=True in Python) to "
            "run it."
        )


def _mark(checksum: str) -> Path:
    return files.cache_folder() / "trusted-code" / checksum
