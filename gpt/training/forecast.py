"""How long a run will take: by a rate that was measured here, or else by arithmetic."""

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

# The share of the peak that modded-nanogpt's optimization track reaches on A100s, and on H100s.
# A GPU for which nobody has published one gets the lower.
A100_MFU, OTHER_MFU = 0.5, 0.37
CORE_FLOPS = {"fp32": 4e10, "bf16": 1.2e11}
UNKNOWN_GPU_FLOPS = 4e12
# What every GPU spends on a step whatever its share: the optimizer's 36 bytes at 1.25 TB/s.
SECONDS_PER_PARAMETER = 36 / 1.25e12
PYTHON_SECONDS, CPU_OTHER_SECONDS, GPU_OTHER_SECONDS = 3, 5, 120


@dataclass(frozen=True)
class Forecast:
    seconds: float
    basis: str


@dataclass(frozen=True)
class Machine:
    gpu: str | None
    count: int
    """Of its GPUs, or else of the threads that a process gets."""
    is_here: bool = True
    rates: list[Rate] = field(default_factory=known_rates)

    @classmethod
    def of(cls, config: Config, wanted_gpus: int = 1) -> "Machine":
        """This one, unless the config needs GPUs that it lacks."""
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
        """`threads` is what each rank has on a CPU."""
        flops, key = flops_per_step(config), step_key(config)
        names = {self.gpu: 1} if self.gpu else {cpu_name(n): n for n in _thread_counts()}
        units = ranks if self.gpu else ranks * threads
        fixed = SECONDS_PER_PARAMETER * count_parameters(config.model) if self.gpu else 0

        def distance(rate: Rate) -> tuple[bool, float]:
            sizes = abs(math.log(rate.flops_per_step / flops))
            shares = abs(math.log(rate.ranks * names[rate.device] / units))
            return rate.step != key, sizes + shares + (rate.ranks != ranks)

        usable = [rate for rate in self.rates if rate.device in names and self.is_here]
        # A much smaller or larger model says less about this one than the data sheet does.
        usable = [rate for rate in usable if 0.1 < rate.flops_per_step / flops < 10]
        other = GPU_OTHER_SECONDS if self.gpu else CPU_OTHER_SECONDS
        if near := min(usable, key=distance, default=None):
            work = flops / near.flops_per_step * near.ranks * names[near.device] / units
            step = near.seconds_per_step * work
            is_measured = distance(near) == (False, 0)
            basis = "measured here" if is_measured else "arithmetic, from another run's rate here"
            return Forecast(PYTHON_SECONDS + (near.other_seconds or other) + steps * step, basis)
        speed, assumption = self._assumed_speed(config)
        step = flops / units / speed + fixed
        return Forecast(PYTHON_SECONDS + other + steps * step, f"arithmetic, at {assumption}")

    def _assumed_speed(self, config: Config) -> tuple[float, str]:
        if not self.gpu:
            may_use_bf16 = config.train.precision in ("auto", "bf16")
            speed = CORE_FLOPS[fastest_precision([Schedule.of(config)]) if may_use_bf16 else "fp32"]
            return speed, f"an assumed {speed / 1e9:.0f} GFLOP/s for each core"
        if peak := peak_flops(self.gpu):
            mfu = A100_MFU if "A100" in self.gpu else OTHER_MFU
            return mfu * peak, f"an assumed {mfu:.0%} of the GPU's peak"
        return UNKNOWN_GPU_FLOPS, f"an assumed {UNKNOWN_GPU_FLOPS / 1e12:.0f} TFLOP/s"


def _thread_counts() -> range:
    return range(1, max(os.cpu_count() or 1, torch.get_num_threads()) + 1)


def cost_fields(
    seconds: list[float], where: str, basis: str, gpus: int, price: float | None
) -> dict[str, str]:
    """`seconds` holds one time, or the least and the most."""
    times = dict.fromkeys(console.hours(s) if s else "0" for s in seconds)
    fields = {"Time": f"{' to '.join(times)} hours on {where}" + (f" ({basis})" if basis else "")}
    if price is not None:
        sums = dict.fromkeys(f"${s / 3600 * gpus * price:,.2f}" for s in seconds)
        fields["Cost"] = f"{' to '.join(sums)}, for {gpus} × ${price:,.2f} an hour"
    return fields
