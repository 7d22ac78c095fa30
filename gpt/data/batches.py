"""From a step and a rank to a Batch.

A run's sequences have a fixed order, which follows from its seed. A step's batch is a stretch of
that order, and each rank reads its own rows of it. So there is no data loader state to save, and
the number of ranks does not change what the model sees.

Shapes: B sequences of T tokens.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpt.config import Config
from gpt.data.dataset import TokenData
from gpt.data.mixture import Indices, interleave
from gpt.data.permutation import shuffled
from gpt.data.unseen import Unseen

IGNORE_INDEX = -100  # a target that is not scored, as in PyTorch's cross_entropy
PREFETCHED_BATCHES = 4


class Batch(NamedTuple):
    inputs: Tensor
    """(B, T) token ids."""
    targets: Tensor
    """(B, T): the token after each input, or IGNORE_INDEX."""
    target_count: int
    """The scored targets of the whole step, on all ranks. The loss is their mean."""
    positions: Tensor | None = None
    """(B, T). None stands for 0, 1, 2 and so on."""
    document_ids: Tensor | None = None
    """(B, T). None stands for one document in each row."""

    @classmethod
    def from_sequences(cls, sequences: Tensor, ranks: int = 1) -> "Batch":
        """Score every token of (B, T + 1) sequences. Every rank has the same number of them."""
        inputs, targets = sequences[:, :-1], sequences[:, 1:]
        return cls(inputs, targets, ranks * targets.numel())

    def rows(self, first: int, count: int) -> "Batch":
        rows: dict[str, Any] = {name: t[first : first + count] for name, t in self._tensors()}
        return self._replace(**rows)

    def uploaded(self, upload: Callable[[Tensor], Tensor]) -> "Batch":
        """Move all its tensors to a device in one copy."""
        names, tensors = zip(*self._tensors())
        return self._replace(**dict(zip(names, upload(torch.stack(tensors)))))

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return [(name, value) for name, value in zip(self._fields, self) if torch.is_tensor(value)]


class SequenceRange(Protocol):
    """Which sequences make a step's batch. The schedule decides that."""

    @property
    def first_sequence(self) -> int: ...

    @property
    def batch_size(self) -> int: ...


@dataclass(frozen=True)
class BatchReader:
    data: TokenData
    config: Config
    rank: int = 0
    ranks: int = 1

    def read(self, step: SequenceRange) -> Batch:
        """This rank's rows of the step's batch."""
        count = step.batch_size // self.ranks
        first = step.first_sequence + self.rank * count
        return Batch.from_sequences(self.sequences(first, count), self.ranks)

    def prefetch(self, steps: Sequence[SequenceRange]) -> Generator[Batch]:
        """Read each batch a few steps early, so that a slow disk does not hold up training."""
        with ThreadPoolExecutor(1) as thread:
            queue: deque[Future[Batch]] = deque()
            for step in steps:
                queue.append(thread.submit(self.read, step))
                if len(queue) > PREFETCHED_BATCHES:
                    yield queue.popleft().result()
            while queue:
                yield queue.popleft().result()

    def sequences(self, first: int, count: int) -> Tensor:
        """(count, T + 1) tokens, from number `first` on in the run's order."""
        sequences = np.empty((count, self.config.model.context_length + 1), np.int64)
        weights = list(self.config.data.weights.values())
        # A mixture's datasets take turns. With one dataset, all the rows are its own.
        by_dataset = interleave(np.arange(first, first + count), weights)
        for dataset, (rows, numbers) in enumerate(by_dataset):
            sequences[rows] = self._from_dataset(dataset, numbers)
        return torch.from_numpy(sequences)

    def _from_dataset(self, dataset: int, numbers: Indices) -> Indices:
        """`numbers` count the sequences that the run takes from this dataset, from 0.

        The first epoch has only what the model's earlier runs left unread. Later ones have all.
        """
        file, length = self.data.train[dataset], self.config.model.context_length
        unread = Unseen(len(file), self.data.visits[dataset])
        whole = Unseen(len(file))

        beyond_first_epoch = numbers - unread.count(length)
        later_epochs, later_indices = np.divmod(beyond_first_epoch, max(1, whole.count(length)))
        epochs = np.where(beyond_first_epoch < 0, 0, later_epochs + 1)
        indices = np.where(beyond_first_epoch < 0, numbers, later_indices)

        sequences = np.empty((len(numbers), length + 1), np.int64)
        for epoch in np.unique(epochs):
            pool = whole if epoch else unread
            chosen = indices[epochs == epoch]
            key = order_key(self.config, dataset, epoch)
            if key:
                chosen = shuffled(chosen, pool.count(length), key)
            sequences[epochs == epoch] = file.rows(pool.starts(chosen, length), length)
        return sequences


def order_key(config: Config, dataset: int, epoch: int = 0) -> str | None:
    """What seeds the shuffle of the dataset at this place in the mixture. None if there is none."""
    if not config.data.shuffle:
        return None
    key = f"{config.train.seed}/{epoch}"
    return f"{key}/{dataset}" if dataset else key
