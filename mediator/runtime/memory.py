"""How a serving process manages its memory."""

import ctypes
import gc
import platform

# At the default of 700, the requests in flight are walked again and again.
_ALLOCATIONS_PER_COLLECTION = 10_000
# Options of glibc's `mallopt`.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_FREE_BYTES = 32 * 1024 * 1024
_LARGEST_FROM_HEAP_BYTES = 4 * 1024 * 1024


def prepare_to_serve() -> None:
    # What was loaded at start stays for good, and need not be walked by every collection.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    if platform.libc_ver()[0] == "glibc":
        # It would give a large delivery's buffers back to the system, and getting them again takes a third of the time.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP_BYTES)
