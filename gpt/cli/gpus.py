"""gptlab gpus"""

import click

from gpt.cli.common import echo
from gpt.errors import UserError, first_line


@click.command()
def gpus() -> None:
    """Run a matrix product on every NVIDIA GPU, or say what is wrong."""
    import torch

    from gpt.config import TrainConfig
    from gpt.training.device import open_device, why_no_cuda

    if not torch.cuda.is_available():
        raise UserError(why_no_cuda())
    for index in range(torch.cuda.device_count()):
        try:
            device = open_device(TrainConfig(device="cuda"), index)
            ones = torch.ones(256, 256, device=device.target, dtype=device.dtype)
            if not (ones @ ones).eq(256).all():
                raise RuntimeError("a matrix product came out wrong")
        except RuntimeError as error:
            raise UserError(
                f"GPU {index} failed: {first_line(error)}. Check nvidia-smi, and reboot or "
                "replace the machine."
            ) from error
        echo(f"GPU {index}: {device.name} works, in {device.precision}. {device.note}".rstrip())
