"""Settings for a process that does nothing but serve."""

import ctypes
import gc
import sys

# glibc's numbers for mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def tune_process() -> None:
    # gRPC makes many short-lived objects a call, and each collection would also walk all that was imported.
    gc.freeze()
    gc.set_threshold(10_000)
    # The loop gives up the GIL in each call to gRPC, and waits this long for it while another thread decodes.
    sys.setswitchinterval(0.0005)
    # glibc gives a freed large buffer back to the kernel, so each request would fault its pages in anew.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
