"""Read batches and take steps outside a run."""

from gpt.data.batches import Batch, BatchReader
from gpt.data.dataset import TokenData


def batch_at(step, files, config, rows, consumed=None):
    """Some rows of a step's sequences, from these token files."""
    data = TokenData(files, None, None, {}, {}, {}, [], consumed or [()] * len(files))
    first = (step - 1) * config.train.batch_size + rows.start
    return BatchReader(data, config).sequences(first, len(rows)).numpy()


def take_step(trainer, number, sequences):
    """At the peak learning rate."""
    step = trainer.schedule.at(number)._replace(lr_factor=1.0)
    return trainer.train_step(step, Batch.from_sequences(sequences))
