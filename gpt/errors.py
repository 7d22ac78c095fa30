"""The error that a user can act on."""

import difflib
import traceback
from collections.abc import Iterable

# The names of the modules that are made from a user's files start with this.
USERS_PACKAGE = "gptlab_code_"
# torch's frames between one module's `forward` and the next.
PLUMBING = ("_wrapped_call_impl", "_call_impl")


class UserError(Exception):
    """A problem that the user can fix. The message names its cause and the remedy."""

    exit_status = 2


class RankLostError(UserError):
    """Another rank died or stopped answering, which is no fault of the input."""

    exit_status = 1

    def __str__(self) -> str:
        return (
            f"Lost contact with another rank ({self.args[0]:.200}). Run the same command again to "
            "continue from the last checkpoint."
        )


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """Name the choice nearest to a mistyped word, or all of them when none is near."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(wrong.lower(), choices, n=1, cutoff=0.55):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in a message of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def users_traceback(error: Exception) -> str | None:
    """From the first line of the user's files on, if the error arose in them."""
    step = None if isinstance(error, UserError) else error.__traceback__
    while step and not step.tb_frame.f_globals.get("__name__", "").startswith(USERS_PACKAGE):
        step = step.tb_next
    if step is None:
        return None
    whole = traceback.TracebackException(type(error), error, step)
    whole.stack[:] = [frame for frame in whole.stack if frame.name not in PLUMBING]
    return "".join(whole.format())


def check_format(path: object, found: int, supported: int) -> None:
    if found > supported:
        raise UserError(
            f"{path} has format {found}, and this gptlab reads up to {supported}. Upgrade gptlab."
        )
