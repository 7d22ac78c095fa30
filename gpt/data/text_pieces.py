"""Cut text of any length into pieces, only where that changes no GPT-2 token.

GPT-2 first splits text into words, numbers, runs of punctuation and runs of white space, and no
token crosses those splits. We cut only at two kinds of place where GPT-2 always splits.
"""

import re
from collections.abc import Iterable, Iterator

from gpt.errors import UserError

PIECE_CHARACTERS = 2**16
MAX_UNBROKEN_CHARACTERS = 2**22

_SAFE_CUT = re.compile(
    # Before the last character of a run of white space. A long run thus ends its piece, which is
    # the one place where tiktoken's pattern can match it without overflowing its stack.
    r"(?=[^\S\x1c-\x1f]\S)"
    # Between a letter or digit and punctuation, for text that has no spaces.
    r"|(?<=[^\W_])(?=[,.;:/+\"。，、])"
)


def cut(chunks: Iterable[str], length: int = PIECE_CHARACTERS, origin: str = "") -> Iterator[str]:
    """Rejoin `chunks` and yield pieces that end at the first safe place past `length`."""
    text = ""
    for chunk in chunks:
        # What is left of the earlier chunks was searched already, up to its last two characters.
        search_from = max(length, len(text) - 2)
        text += chunk
        start = 0
        place = _SAFE_CUT.search(text, search_from)
        while place:
            _check_length(place.start() - start, origin)
            yield text[start : place.start()]
            start = place.start()
            place = _SAFE_CUT.search(text, start + length)
        text = text[start:]
        _check_length(len(text), origin)
    if text:
        yield text


def _check_length(characters: int, origin: str) -> None:
    if characters > MAX_UNBROKEN_CHARACTERS:
        raise UserError(
            f"{origin or 'The text'} goes on for more than {MAX_UNBROKEN_CHARACTERS:,} characters "
            "without a break between words, which is the limit. Remove that part."
        )
