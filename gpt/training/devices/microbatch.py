"""How a step's batch is shared among the ranks, and cut into microbatches of one size."""

import math
from fractions import Fraction

import torch

from gpt.config import Config, ModelConfig, TrainConfig
from gpt.errors import UserError
from gpt.model.loss import LONGEST_SUM
from gpt.model.size import count_parameters, flops_per_token
from gpt.training.devices.device import Device

AUTO_WITHOUT_CUDA = 12
AUTO_MEMORY_FRACTION = 2 / 3  # the rest is for the allocator's gaps, NCCL and the estimate's error


def rows_per_rank(config: TrainConfig, ranks: int) -> int:
    """The sequences that each rank takes in a step."""
    batch = config.batch_size
    if batch % ranks:
        below = batch // ranks * ranks
        sizes = " or ".join(str(size) for size in (below, below + ranks) if size)
        counts = ", ".join(str(n) for n in range(1, 2 * ranks + 1) if batch % n == 0)
        raise UserError(
            f"{ranks} ranks cannot share a train.batch_size of {batch} evenly. Set it to {sizes}, "
            f"or use one of these numbers of ranks: {counts}."
        )
    return batch // ranks


def even_sizes(rows: int, most: float = math.inf) -> list[int]:
    """The sizes that cut a rank's rows into equal microbatches, so that none of them recompiles."""
    return [size for size in range(1, rows + 1) if rows % size == 0 and size <= max(1, most)]


def microbatch_size(config: Config, ranks: int, device: Device) -> int:
    rows, asked = rows_per_rank(config.train, ranks), config.train.microbatch_size
    if asked == "auto" and device.is_cuda:
        return _suit_the_gpu(config.model, rows, device)
    most = AUTO_WITHOUT_CUDA if asked == "auto" else asked
    longest = LONGEST_SUM.get(device.target.type)
    if longest:  # a weight's gradient sums over the tokens
        if config.model.context_length > longest:
            raise UserError(
                f"A model.context_length above {longest:,} can give wrong gradients on this "
                f"device ({device.name}). Lower it, or set train.device=cpu."
            )
        most = min(most, longest // config.model.context_length)
    return even_sizes(rows, most)[-1]


def _suit_the_gpu(model: ModelConfig, rows: int, device: Device) -> int:
    """Of the sizes that fit, the one that keeps most of the GPU busy, and then the largest.

    Repeatable attention runs its backward pass as one block per sequence and head, so a last wave
    that is only partly full leaves multiprocessors idle.
    """
    gpu = torch.cuda.get_device_properties(device.target)
    fixed, per_sequence = estimate_memory(model, device.dtype)
    sizes = even_sizes(rows, (AUTO_MEMORY_FRACTION * gpu.total_memory - fixed) / per_sequence)

    def busy(size: int) -> Fraction:
        waves = Fraction(size * model.n_heads, gpu.multi_processor_count)
        return waves / math.ceil(waves)

    return max(sizes, key=lambda size: (busy(size), size))


def estimate_memory(model: ModelConfig, dtype: torch.dtype) -> tuple[int, int]:
    """Bytes for a step, and more for each sequence. Fitted, from above, to rehearsals' peaks."""
    # A block that does more work on a token than the reference's keeps more values of it too.
    deeper = {"n_layers": model.n_layers + 1}
    block = flops_per_token(model.model_copy(update=deeper)) - flops_per_token(model)
    usual = (72 * model.emb_dim + 12 * model.context_length) * model.emb_dim
    stream = round(model.n_layers * model.emb_dim * max(1, block / usual))
    eager, compiled = 32 * stream, 16 * stream + 2 * model.vocab_size  # values kept for a token
    per_sequence = max(eager, compiled) * dtype.itemsize * model.context_length
    return 26 * count_parameters(model), per_sequence
