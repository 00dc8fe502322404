"""Has each of the server's processes print its allocated bytes and its number of objects, on SIGUSR1.

Resident memory moves by megabytes with what malloc keeps, which would hide a slow leak. The soak sets
PYTHONMALLOC=malloc, so this covers Python's objects too.
"""

import ctypes
import gc
import os
import signal


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def _report(*_):
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    info = mallinfo2()
    mapped, in_arenas = info.field4, info.field7
    os.write(1, f"process {os.getpid()} holds {mapped + in_arenas} {len(gc.get_objects())}\n".encode())


signal.signal(signal.SIGUSR1, _report)
