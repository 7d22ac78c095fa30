"""The error that a user can act on."""

import difflib
import traceback
from collections.abc import Iterable

# The names of the modules that are made from a user's files start with this.
USERS_PACKAGE = "gptlab_code_"
# torch's frames between one module's `forward` and the next, which only clutter a traceback.
TORCH_FRAMES = ("_wrapped_call_impl", "_call_impl")


class UserError(Exception):
    """A problem that the user can fix. The message names its cause and the remedy."""

    exit_status = 2


class RankLostError(UserError):
    """Another rank died or stopped answering. The input is not at fault, so the status differs."""

    exit_status = 1

    def __str__(self) -> str:
        return (
            f"Lost contact with another rank ({self.args[0]:.200}). Run the same command again to "
            "continue from the last checkpoint."
        )


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Name the choice nearest to a mistyped word, or all of them when none is near."""
    choices = list(choices)
    nearest = difflib.get_close_matches(wrong.lower(), choices, n=1, cutoff=0.55)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """The first line of a library's error, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def users_traceback(error: Exception) -> str | None:
    """If the error arose in the user's files, its traceback from where it enters them."""
    entry = error.__traceback__
    while entry and not entry.tb_frame.f_globals.get("__name__", "").startswith(USERS_PACKAGE):
        entry = entry.tb_next
    if entry is None:
        return None
    shown = traceback.TracebackException(type(error), error, entry)
    shown.stack[:] = [frame for frame in shown.stack if frame.name not in TORCH_FRAMES]
    return "".join(shown.format())


def check_format(path: object, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(
            f"{path} has format {found}, and this gptlab reads up to {supported}. Upgrade gptlab."
        )
