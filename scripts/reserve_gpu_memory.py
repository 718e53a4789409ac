"""Runs COMMAND while all but FREE_GIB of a GPU's memory is allocated.

Usage: reserve_gpu_memory.py DEVICE FREE_GIB COMMAND...
"""

import ctypes
import subprocess
import sys


def main() -> int:
    device, free_gib, *command = sys.argv[1:]
    driver = ctypes.CDLL("libcuda.so.1")

    def call_driver(name: str, *arguments: object) -> None:
        if status := driver[name](*arguments):
            sys.exit(f"{name} failed with status {status}")

    context, address = ctypes.c_void_p(), ctypes.c_uint64()
    free_bytes, total_bytes = ctypes.c_size_t(), ctypes.c_size_t()
    call_driver("cuInit", 0)
    call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), int(device))
    call_driver("cuCtxSetCurrent", context)
    call_driver("cuMemGetInfo_v2", ctypes.byref(free_bytes), ctypes.byref(total_bytes))
    reserved_bytes = ctypes.c_size_t(free_bytes.value - (int(free_gib) << 30))
    call_driver("cuMemAlloc_v2", ctypes.byref(address), reserved_bytes)
    print(f"reserved {reserved_bytes.value >> 20} MiB", flush=True)
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
