"""What `auto` means on a CPU. These are rules and never timings, so a run repeats its bytes.

The constants were measured on two Zen 5 cores.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from gpt.optim.schedule import Schedule
from gpt.parts.checks.bf16 import bf16_obstacle

# A study sets this for its runs, so that they all compute alike.
STUDY_MODE = "GPTLAB_CPU_MODE"

# In a smaller step, the casts to bf16 take longer than the faster matmuls save.
BF16_FLOPS_PER_STEP = 5e8
# Compiling speeds up the work between the matmuls, which grows with the activations.
CORE_SECONDS_SAVED_PER_ACTIVATION = 2e-8
# Each process traces the model and checks its gradients. The first also builds the kernels.
TRACING_SECONDS, TRACING_SECONDS_PER_LAYER = 5, 0.5
BUILDING_SECONDS, BUILDING_SECONDS_PER_LAYER = 8, 1.2
ONEDNN_WIDTH = 256


@dataclass(frozen=True)
class CpuMode:
    precision: str = "fp32"
    compiled: bool = False
    note: str | None = None
    """Why the precision is not the fastest."""

    def as_environment(self) -> dict[str, str]:
        return {STUDY_MODE: f"{self.precision} {'compiled' if self.compiled else 'eager'}"}

    @classmethod
    def from_environment(cls) -> "CpuMode | None":
        if STUDY_MODE not in os.environ:
            return None
        precision, mode = os.environ[STUDY_MODE].split()
        return cls(precision, mode == "compiled")


def has_bf16() -> bool:
    """Without these instructions, bf16 is emulated and slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def fastest_precision(schedules: Iterable[Schedule]) -> str:
    """It goes by the whole step, so that the number of ranks has no say in it."""
    is_large = any(schedule.flops / schedule.steps >= BF16_FLOPS_PER_STEP for schedule in schedules)
    return "bf16" if is_large and has_bf16() else "fp32"


def seconds_saved_by_compiling(schedule: Schedule, cores: int, runs: int = 1) -> float:
    """Over `runs` of one model, which share the compiler's cache. It may be negative."""
    layers = schedule.model.n_layers
    faster_steps = schedule.activations * CORE_SECONDS_SAVED_PER_ACTIVATION / cores
    tracing = TRACING_SECONDS + layers * TRACING_SECONDS_PER_LAYER
    building = BUILDING_SECONDS + layers * BUILDING_SECONDS_PER_LAYER
    return runs * (faster_steps - tracing) - building


def fastest_mode(schedule: Schedule, cores: int) -> CpuMode:
    precision, compiled = (
        fastest_precision([schedule]),
        seconds_saved_by_compiling(schedule, cores) > 0,
    )
    obstacle = bf16_obstacle(schedule.model) if precision == "bf16" else None
    if obstacle:
        return CpuMode("fp32", compiled, f"Training in fp32, which is slower: {obstacle}.")
    return CpuMode(precision, compiled)


def choose_fp32_matmuls(width: int) -> None:
    """On AMD's CPUs with AVX-512, oneDNN's are twice as fast as MKL's, unless they are small.

    PyTorch uses oneDNN only when bf16 rounding is allowed. oneDNN does round only where there is
    AMX, and a matmul that needs all of fp32's bits confirms that.
    """
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return
    matmuls = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    matmuls.fp32_precision = "bf16" if width >= ONEDNN_WIDTH else "ieee"
    values = torch.full((128, 128), 1 + 2**-23)
    if not torch.equal(values @ torch.eye(128), values):
        matmuls.fp32_precision = "ieee"
