"""glibc's allocator settings. They cannot be undone, so they are only for processes of our own."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc reuse freed tensors: on a small model, page faults cost more than arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that glibc accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
