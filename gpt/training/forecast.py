"""Estimate how long a run will take, from a speed measured on this machine or else from FLOPs."""

import math
import os
from dataclasses import dataclass, field

import torch

from gpt import console
from gpt.config import Config
from gpt.model.size import count_parameters
from gpt.optim.schedule import Schedule
from gpt.training.devices.cpu import fastest_precision
from gpt.training.devices.device import choose_device, cpu_name, peak_flops
from gpt.training.preflight import lacks_its_gpu
from gpt.training.rates import Rate, flops_per_step, known_rates, step_key

# The fraction of peak FLOP/s that modded-nanogpt's optimization track reaches.
A100_MFU = 0.5
OTHER_MFU = 0.37  # measured on H100s, and assumed for all other GPUs
CORE_FLOPS = {"fp32": 4e10, "bf16": 1.2e11}
UNKNOWN_GPU_FLOPS = 4e12
# However many GPUs there are, each one's optimizer moves 36 bytes per parameter, at 1.25 TB/s.
SECONDS_PER_PARAMETER = 36 / 1.25e12
PYTHON_START_SECONDS = 3
# The time for compiling, validating, saving and testing.
CPU_OTHER_SECONDS = 5
GPU_OTHER_SECONDS = 120


@dataclass(frozen=True)
class Forecast:
    seconds: float
    basis: str


@dataclass(frozen=True)
class Machine:
    gpu: str | None
    count: int
    """The number of GPUs, or on a CPU the number of threads that a process gets."""
    is_here: bool = True
    rates: list[Rate] = field(default_factory=known_rates)

    @classmethod
    def of(cls, config: Config, wanted_gpus: int = 1) -> "Machine":
        """This machine, or the one that the config assumes if it needs GPUs and there are none."""
        if lacks_its_gpu(config):
            count = max(config.train.assumed_gpu_count, wanted_gpus)
            return cls(config.train.assumed_gpu, count, is_here=False)
        device = choose_device(config.train)
        if device.target.type == "cpu":
            return cls(None, torch.get_num_threads())
        return cls(device.name, torch.cuda.device_count() if device.is_cuda else 1)

    def describe(self, ranks: int, threads: int) -> str:
        if self.gpu:
            return f"{ranks} × {self.gpu}" + ("" if self.is_here else " (assumed)")
        return f"{ranks} × {cpu_name(threads)}"

    def forecast(self, config: Config, steps: int, ranks: int, threads: int) -> Forecast:
        """`threads` is the number of threads of each rank. It only matters on a CPU."""
        flops = flops_per_step(config)
        key = step_key(config)
        # The work is divided among units, which are GPUs or CPU threads.
        units = ranks if self.gpu else ranks * threads
        units_per_rank = {self.gpu: 1} if self.gpu else {cpu_name(n): n for n in _thread_counts()}

        def units_of(rate: Rate) -> int:
            return rate.ranks * units_per_rank[rate.device]

        def distance(rate: Rate) -> tuple[bool, float]:
            in_size = abs(math.log(rate.flops_per_step / flops))
            in_units = abs(math.log(units_of(rate) / units))
            return rate.step != key, in_size + in_units + (rate.ranks != ranks)

        usable = [rate for rate in self.rates if rate.device in units_per_rank and self.is_here]
        # A much smaller or larger model says less about this one than the data sheet does.
        usable = [rate for rate in usable if 0.1 < rate.flops_per_step / flops < 10]
        other_seconds: float = GPU_OTHER_SECONDS if self.gpu else CPU_OTHER_SECONDS
        if usable:
            nearest = min(usable, key=distance)
            relative_work = flops / nearest.flops_per_step * units_of(nearest) / units
            step_seconds = nearest.seconds_per_step * relative_work
            other_seconds = nearest.other_seconds or other_seconds
            is_measured = distance(nearest) == (False, 0)
            basis = "measured here" if is_measured else "arithmetic, from another run's speed here"
        else:
            speed, assumption = self._assumed_speed(config)
            step_seconds = flops / units / speed
            if self.gpu:
                step_seconds += SECONDS_PER_PARAMETER * count_parameters(config.model)
            basis = f"arithmetic, at {assumption}"
        return Forecast(PYTHON_START_SECONDS + other_seconds + steps * step_seconds, basis)

    def _assumed_speed(self, config: Config) -> tuple[float, str]:
        if not self.gpu:
            may_use_bf16 = config.train.precision in ("auto", "bf16")
            speed = CORE_FLOPS[fastest_precision([Schedule.of(config)]) if may_use_bf16 else "fp32"]
            return speed, f"an assumed {speed / 1e9:.0f} GFLOP/s for each core"
        peak = peak_flops(self.gpu)
        if peak:
            mfu = A100_MFU if "A100" in self.gpu else OTHER_MFU
            return mfu * peak, f"an assumed {mfu:.0%} of the GPU's peak"
        return UNKNOWN_GPU_FLOPS, f"an assumed {UNKNOWN_GPU_FLOPS / 1e12:.0f} TFLOP/s"


def _thread_counts() -> range:
    return range(1, max(os.cpu_count() or 1, torch.get_num_threads()) + 1)


def cost_fields(
    seconds: list[float], where: str, basis: str, gpus: int, price: float | None
) -> dict[str, str]:
    """The Time and Cost rows of a dry run. `seconds` is one time, or the shortest and longest."""
    times = dict.fromkeys(console.hours(s) if s else "0" for s in seconds)
    fields = {"Time": f"{' to '.join(times)} hours on {where}" + (f" ({basis})" if basis else "")}
    if price is not None:
        sums = dict.fromkeys(f"${s / 3600 * gpus * price:,.2f}" for s in seconds)
        fields["Cost"] = f"{' to '.join(sums)}, for {gpus} × ${price:,.2f} an hour"
    return fields
