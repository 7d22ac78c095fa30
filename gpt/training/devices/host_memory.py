"""Tune malloc to avoid page faults, which can take a fifth of a step's time on a CPU."""

import ctypes
import os
import platform
from pathlib import Path

LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
# The options of glibc's mallopt.
TRIM_THRESHOLD = -1
MMAP_THRESHOLD = -3
MMAP_MAX = -4
# The values that glibc chooses by itself once a process has freed a large tensor.
USUAL_OPTIONS = {TRIM_THRESHOLD: 2**26, MMAP_THRESHOLD: 2**25, MMAP_MAX: 2**16}

_is_keeping = False


def use_huge_pages() -> None:
    """Large tensors on the host then cost 512 times fewer page faults."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault(HUGE_PAGES, "1")


def keep_freed_memory() -> None:
    """malloc would hand each large tensor back to Linux, which clears it for the next step."""
    global _is_keeping
    if LIBC:
        LIBC.mallopt(MMAP_MAX, 0)
        LIBC.mallopt(TRIM_THRESHOLD, -1)
        _is_keeping = True


def stop_keeping_freed_memory() -> None:
    global _is_keeping
    if LIBC and _is_keeping:
        for option, value in USUAL_OPTIONS.items():
            LIBC.mallopt(option, value)
        LIBC.malloc_trim(0)
        _is_keeping = False


def release_freed_memory() -> None:
    if LIBC:
        LIBC.malloc_trim(0)
