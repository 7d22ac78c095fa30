"""Everything that differs between a CPU and the kinds of GPU."""

import gc
import os
import platform
import re
import resource
import shutil
import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from gpt.config import ModelConfig, TrainConfig
from gpt.errors import UserError
from gpt.model.loss import usual_chunk
from gpt.model.precision import autocast
from gpt.training.devices import cpu, host_memory
from gpt.training.devices.cpu import CpuMode

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
}

PLAIN = CpuMode()

# Dense half-precision TFLOP/s with fp32 accumulation, from NVIDIA's data sheets. First match wins.
PEAK_TFLOPS = {
    "B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "G?H200": 989,
    "A100": 312, "L40S": 362, "L40": 181, "L4": 121, "A10": 125, "A40": 150, "RTX A6000": 155,
    "RTX 4090": 165, "RTX 3090": 71, "V100-PCIE": 112, "V100": 125, "T4": 65,
}  # fmt: skip


@dataclass(frozen=True)
class Device:
    target: torch.device
    name: str
    precision: str
    compiled: bool
    asked_loss_chunk: int | None = None
    notes: tuple[str, ...] = ()
    """What the user should know about automatic choices."""

    def with_note(self, note: str) -> "Device":
        return replace(self, notes=(*self.notes, note))

    def eager(self, reason: str) -> "Device":
        noted = self.with_note(f"Running eagerly, which is slower: {reason}.")
        return replace(noted, compiled=False)

    @property
    def loss_chunk(self) -> int:
        if self.asked_loss_chunk is not None:
            return self.asked_loss_chunk
        is_compiled_for_gpu = self.compiled and self.target.type != "cpu"
        return 0 if is_compiled_for_gpu else usual_chunk(self.target, self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def test_precision(self) -> str:
        """Of validation and test losses. The make of a CPU must have no say in them."""
        return "fp32" if self.target.type == "cpu" or self.precision == "tf32" else self.precision

    @property
    def is_cuda(self) -> bool:
        return self.target.type == "cuda"

    @property
    def optimizer_guards_itself(self) -> bool:
        """Whether fused AdamW honours grad_scale and found_inf. On MPS it ignores them."""
        return self.target.type != "mps"

    def mfu(self, flops_per_second: float) -> float | None:
        """The fraction of this GPU's peak, if we know it."""
        peak = peak_flops(self.name)
        return flops_per_second / peak if peak else None

    def autocast(self) -> torch.autocast:
        return autocast(self.target, self.dtype)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy from the host without making it wait for the work that is queued."""
        if self.is_cuda:
            return tensor.pin_memory().to(self.target, non_blocking=True)
        return tensor.to(self.target)

    def synchronize(self) -> None:
        if self.target.type != "cpu":
            torch.accelerator.synchronize()

    def tune_for(self, model: ModelConfig) -> None:
        if self.target.type == "cpu":
            cpu.choose_fp32_matmuls(model.emb_dim)

    def release_memory(self) -> None:
        """Hand the memory that no tensor uses back."""
        gc.collect()
        host_memory.release_freed_memory()
        if self.is_cuda:
            torch.cuda.empty_cache()
        elif self.target.type == "mps":
            torch.mps.empty_cache()

    def peak_memory(self) -> int:
        """Bytes of tensors on a CUDA GPU; elsewhere, of the whole process."""
        if self.is_cuda:
            return torch.cuda.max_memory_allocated(self.target)
        if platform.system() == "Darwin":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, getrusage would count the peak of the process that started this one.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def peak_flops(gpu: str) -> float | None:
    known = (peak for name, peak in PEAK_TFLOPS.items() if re.search(rf"\b{name}\b", gpu))
    return next((peak * 1e12 for peak in known), None)


def choose_device(
    config: TrainConfig, local_rank: int = 0, ranks: int = 1, cpu_mode: CpuMode = PLAIN
) -> Device:
    """Resolve the `auto`s, or refuse what this machine cannot do."""
    target = _target(config.device, local_rank, ranks)
    notes = []
    if config.device == "auto" and target.type == "cpu" and Path("/dev/nvidiactl").exists():
        notes.append(f"Using the CPU, though this machine has an NVIDIA driver: {why_no_cuda()}")

    is_cpu = target.type == "cpu"
    pays = cpu_mode.compiled if is_cpu else target.type == "cuda"
    compiled = pays if config.compile == "auto" else config.compile
    precision = _precision(config.precision, target)
    if is_cpu and config.precision == "auto":
        precision = cpu_mode.precision
        notes += [cpu_mode.note] if cpu_mode.note else []
    device = Device(target, _name(target), precision, compiled, config.loss_chunk, tuple(notes))
    obstacle = compile_obstacle(target) if compiled else None
    if obstacle:
        if config.compile is True:
            raise UserError(f"train.compile is true, but {obstacle}, or set train.compile=false.")
        return device.eager(obstacle)
    return device


def open_device(config: TrainConfig, local_rank: int = 0, ranks: int = 1) -> Device:
    """Choose the device, and set this process up for it."""
    host_memory.use_huge_pages()
    device = choose_device(config, local_rank, ranks)
    if device.is_cuda:
        torch.cuda.set_device(device.target)
        has_tf32 = device.precision != "fp32"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = has_tf32

    deterministic = config.deterministic and device.target.type != "mps"
    torch.set_deterministic_debug_mode("error" if deterministic else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return device


def inference_device(kind: str, model: ModelConfig) -> torch.device:
    """Where to run a model in fp32, with this process's matmuls chosen to suit it."""
    device = choose_device(TrainConfig.model_validate({"device": kind, "compile": False}))
    device.tune_for(model)
    return device.target


def compile_obstacle(target: torch.device) -> str | None:
    """What keeps torch.compile from working here, with the remedy."""
    on_cuda = target.type == "cuda"
    if on_cuda and torch.cuda.get_device_capability(target) < (7, 0):
        return "torch.compile needs a Volta or newer GPU; use one"
    named = os.environ.get("CC" if on_cuda else "CXX")
    usual = ["gcc", "clang"] if on_cuda else ["clang++" if platform.system() == "Darwin" else "g++"]
    if not any(map(shutil.which, [named] if named else usual)):
        return "torch.compile finds no C compiler; install build-essential"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "torch.compile finds no Python.h; install python3-dev"
    return None


def _target(kind: str, local_rank: int, ranks: int) -> torch.device:
    has_mps = torch.backends.mps.is_available() and ranks == 1
    if kind == "auto":
        kind = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if kind == "mps" and not has_mps:
        raise UserError("train.device is mps, which needs a Mac and one rank. Set it to auto.")
    if kind != "cuda":
        return torch.device(kind)
    if not torch.cuda.is_available():
        remedy = "To use the CPU on purpose, add --set train.device=cpu."
        raise UserError(f"train.device is cuda, but {why_no_cuda()} {remedy}")
    gpus = torch.cuda.device_count()
    if max(local_rank + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > gpus:
        raise UserError(f"This machine has more ranks than GPUs. Use --nproc_per_node={gpus}.")
    return torch.device("cuda", local_rank)


def why_no_cuda() -> str:
    if torch.version.cuda is None:  # as is the default wheel for Arm, which a GH200 gets
        return (
            f"torch {torch.__version__} was built without CUDA. On a machine with an NVIDIA GPU, "
            f"run `uv pip install --reinstall-package torch --torch-backend=auto "
            f"torch=={torch.__version__.partition('+')[0]}`, and export UV_NO_SYNC=1 to keep it."
        )
    return (
        f"torch {torch.__version__} finds no GPU. Check CUDA_VISIBLE_DEVICES, and that nvidia-smi "
        f"shows a driver for CUDA {torch.version.cuda} or later."
    )


def _precision(asked: str, target: torch.device) -> str:
    # is_bf16_supported() counts emulation, which is far slower than fp16.
    native = target.type == "cuda" and torch.cuda.get_device_capability(target) >= (8, 0)
    if asked == "tf32" and not native:
        raise UserError("tf32 needs an Ampere or newer GPU. Set train.precision to fp32 or auto.")
    if target.type != "cuda":
        return "fp32" if asked == "auto" else asked
    if asked == "bf16" and not native:
        raise UserError("bf16 needs an Ampere or newer GPU. Set train.precision to fp16 or auto.")
    return asked if asked != "auto" else "bf16" if native else "fp16"


def _name(target: torch.device) -> str:
    if target.type == "cuda":
        return torch.cuda.get_device_name(target)
    if target.type == "mps":
        return "Apple GPU"
    return cpu_name(torch.get_num_threads())


def cpu_name(threads: int) -> str:
    return f"{platform.machine()} CPU ({threads} thread{'s' * (threads > 1)})"
