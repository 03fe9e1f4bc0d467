"""Settings for glibc's allocator.

They cannot be undone. So only the command and worker processes apply them, never a library call.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Make glibc reuse the memory of freed tensors, and not give it back to the system.

    On a small model, the page faults of fresh memory cost more than the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # This is the most that glibc accepts.
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
