"""The part of a token file that a model's earlier runs have not read."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpt.data.mixture import Indices
from gpt.data.permutation import shuffled

ConsumedData = tuple[int, str | None, int]
"""A run's context length, the key of its order if it shuffled, and the sequences that it took."""


@dataclass(frozen=True)
class Unseen:
    """Each earlier run took sequences, in its own order, from what the runs before it had left."""

    tokens: int
    consumed: Sequence[ConsumedData] = ()

    def count(self, length: int) -> int:
        """The number of unread sequences of `length` tokens."""
        if not self._was_shuffled:
            return self.unread_tokens // length
        last_length, _, taken = self.consumed[-1]
        left = max(0, self._before_last_run.count(last_length) - taken)
        return left * (last_length // length)

    def starts(self, indices: Indices, length: int) -> Indices:
        """Where in the file the unread sequences with these indices begin."""
        if not self._was_shuffled:
            return self._read + indices * length
        # Each sequence that the last run did not reach is divided into sequences of `length`.
        last_length, key, taken = self.consumed[-1]
        outer, inner = divmod(indices, last_length // length)
        outer = outer + taken
        if key:
            outer = shuffled(outer, self._before_last_run.count(last_length), key)
        return self._before_last_run.starts(outer, last_length) + inner * length

    def is_scattered(self, length: int) -> bool:
        """Whether unread tokens lie in pieces that sequences of `length` cannot take whole."""
        if not self._was_shuffled:
            return False
        last_length = self.consumed[-1][0]
        return last_length % length > 0 or self._before_last_run.is_scattered(last_length)

    @property
    def unread_tokens(self) -> int:
        """There may be more, if one run has repeated text while some was still unread."""
        return max(0, self.tokens - 1 - self._read)

    @property
    def _was_shuffled(self) -> bool:
        return any(key for _, key, _ in self.consumed)

    @property
    def _read(self) -> int:
        return sum(length * taken for length, _, taken in self.consumed)

    @property
    def _before_last_run(self) -> "Unseen":
        return Unseen(self.tokens, self.consumed[:-1])
