"""The part of a token file that a model's earlier runs have not read."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpt.data.mixture import Indices
from gpt.data.permutation import shuffled

ConsumedData = tuple[int, str | None, int]
"""A run's context length, the key of its order if it shuffled, and the sequences that it took."""


@dataclass(frozen=True)
class Unseen:
    """Each visit took the first so many of what the ones before it had left, in its own order."""

    tokens: int
    visits: Sequence[ConsumedData] = ()

    def count(self, length: int) -> int:
        if not self._was_shuffled:
            return self.unread_tokens // length
        theirs, _, taken = self.visits[-1]
        return max(0, self._before.count(theirs) - taken) * (theirs // length)

    def starts(self, indices: Indices, length: int) -> Indices:
        """Where in the file those of its `count` sequences begin."""
        if not self._was_shuffled:
            return self._read + indices * length
        theirs, key, taken = self.visits[-1]
        whole, part = divmod(indices, theirs // length)
        turns = taken + whole
        own = shuffled(turns, self._before.count(theirs), key) if key else turns
        return self._before.starts(own, theirs) + part * length

    def is_scattered(self, length: int) -> bool:
        """Whether unread tokens lie in pieces that sequences of `length` cannot take whole."""
        if not self._was_shuffled:
            return False
        theirs = self.visits[-1][0]
        return theirs % length > 0 or self._before.is_scattered(theirs)

    @property
    def unread_tokens(self) -> int:
        """There may be more, if one run has repeated text while some was still unread."""
        return max(0, self.tokens - 1 - self._read)

    @property
    def _was_shuffled(self) -> bool:
        return any(key for _, key, _ in self.visits)

    @property
    def _read(self) -> int:
        return sum(length * taken for length, _, taken in self.visits)

    @property
    def _before(self) -> "Unseen":
        return Unseen(self.tokens, self.visits[:-1])
