"""Has glibc reuse the memory of large tensors.

By default it returns each to the system, and the page faults on the next one can take longer than
the arithmetic. This changes the whole process, so only the command line does it.
"""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def reuse_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
