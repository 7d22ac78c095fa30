"""Spare a step on the CPU its page faults, which can take a fifth of its time."""

import ctypes
import os
import platform
from pathlib import Path

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
# The options of glibc's mallopt.
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
# Where glibc's own tuning ends up in a process that has freed a large tensor.
USUAL_OPTIONS = {TRIM_THRESHOLD: 2**26, MMAP_THRESHOLD: 2**25, MMAP_MAX: 2**16}


_is_keeping = False


def use_huge_pages() -> None:
    """Large tensors on the host then cost 512 times fewer page faults."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault(HUGE_PAGES, "1")


def keep_freed_memory() -> None:
    """malloc would hand each large tensor back to Linux, which clears it for the next step."""
    global _is_keeping
    if libc := _glibc():
        libc.mallopt(MMAP_MAX, 0)
        libc.mallopt(TRIM_THRESHOLD, -1)
        _is_keeping = True


def stop_keeping_freed_memory() -> None:
    global _is_keeping
    if _is_keeping and (libc := _glibc()):
        for option, value in USUAL_OPTIONS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
        _is_keeping = False


def release_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
