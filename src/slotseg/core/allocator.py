"""Tunes glibc's allocator for loops that allocate the same large blocks repeatedly."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameter numbers of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_RETAINING_PARAMETERS = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# These thresholds are those that glibc itself reaches in a process that uses large arrays.
_DEFAULT_PARAMETERS = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Makes glibc reuse freed blocks inside the block, and release them afterwards.

    By default glibc unmaps each large block, so every training step would page-fault it in again.
    With another C library this has no effect.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for parameter, value in _RETAINING_PARAMETERS.items():
            libc.mallopt(parameter, value)
        yield
    finally:
        for parameter, value in _DEFAULT_PARAMETERS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
