"""The null GPU: CUDA, cuBLAS and NCCL stand-ins that describe a GPU and run nothing.

A process that starts in `environment()` goes through torch's CUDA dispatcher and allocator, DDP,
Inductor, Triton and ptxas. Whatever a kernel would have computed reads as zero, so losses and times
mean nothing.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt import files

GPUS = ("A100", "H100", "RTX4090", "T4")
SOURCE = Path(__file__).with_name("null.c")
PACKAGES = Path(sysconfig.get_path("purelib"))
CALLERS = ("libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so")
# Triton's launchers and torch look these up by name, so no library lists them.
LOOKED_UP = {
    *("cuInit", "cuCtxSetCurrent", "cuCtxGetLimit", "cuCtxSetLimit", "cuFuncSetAttribute"),
    *("cuFuncSetCacheConfig", "cuGetErrorString", "cuTensorMapEncodeTiled", "cuModuleUnload"),
    *("cuOccupancyMaxActiveClusters", "cuDevicePrimaryCtxRelease", "cuLinkCreate_v2"),
}


def environment(gpu: str = "A100", count: int = 1) -> dict[str, str]:
    """The variables that put a new process on `count` null GPUs."""
    folder = Path(tempfile.gettempdir(), f"gptlab-null-gpu-{os.getuid()}")
    library = _build(folder)
    return {
        "NULL_GPU": gpu,
        "NULL_GPUS": str(count),
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # What is tuned on a GPU that runs nothing must not reach a real one's cache.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def is_active() -> bool:
    return "NULL_GPU" in os.environ


@contextmanager
def requests() -> Iterator[list[list[str]]]:
    """Yield a list that, after the block, has the words of each request that the GPU got."""
    library, lines = ctypes.CDLL(os.environ["LD_PRELOAD"]), list[list[str]]()
    with tempfile.NamedTemporaryFile("r") as log:
        library.null_log_to(log.name.encode())
        try:
            yield lines
        finally:
            library.null_log_to(None)
        lines += map(str.split, log)


def hang() -> None:
    """From now on no collective finishes."""
    ctypes.CDLL(os.environ["LD_PRELOAD"]).null_hang()


def _build(cache: Path) -> Path:
    version = hashlib.sha256(SOURCE.read_bytes() + Path(__file__).read_bytes() + bytes(PACKAGES))
    folder = cache / version.hexdigest()[:16]
    with files.lock(cache / "lock"):
        if not folder.exists():
            with files.new_folder(folder) as partial:
                _compile(partial)
    return folder / "libcuda.so.1"


def _compile(folder: Path) -> None:
    callers = [PACKAGES / "torch/lib" / name for name in CALLERS]
    needed = subprocess.check_output(["nm", "-D", "--undefined-only", *callers], text=True)
    names = set(re.findall(r" ((?:__cuda|cuda[A-Z]|cublas|nccl|cu(?!File)[A-Z])\w*)", needed))
    stub = "__attribute__((weak)) int {}() {{ return 0; }}\n"  # null.c's own definitions win
    (folder / "rest.c").write_text("".join(map(stub.format, sorted(names | LOOKED_UP))))
    headers = ["nvidia/cuda_runtime/include", "triton/backends/nvidia/include"]
    command = ["gcc", "-O1", "-shared", "-fPIC", *(f"-I{PACKAGES / path}" for path in headers)]
    command += [str(SOURCE), "rest.c", "-Wl,-soname,libcuda.so.1", "-ldl", "-o", "libcuda.so.1"]
    subprocess.run(command, cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
