"""gptlab gpus"""

import click

from gpt.cli.common import echo
from gpt.errors import UserError


@click.command()
def gpus() -> None:
    """Check that every NVIDIA GPU works, or say what is wrong.

    Each runs a matrix product and a Triton kernel, and then all of them an NCCL all-reduce.
    """
    from gpt.training.devices.gpu_check import check_gpus

    failures = 0
    for finding in check_gpus():
        echo(finding.line)
        failures += not finding.passed
    if failures:
        raise UserError(f"{failures} of the checks failed. Each one's remedy is above.")
