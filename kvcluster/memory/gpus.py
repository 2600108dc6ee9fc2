"""Which GPUs this process can see. It asks the driver, and makes no CUDA context."""

import ctypes
import uuid
from functools import cache


@cache
def visible_gpus() -> tuple[str, ...]:
    """Their UUIDs by device ordinal. Ordinals differ between processes; UUIDs do not."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    uuids = []
    for ordinal in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid_v2(
            raw, device
        ):
            return ()
        uuids.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return tuple(uuids)


def visible_ordinal(gpu: str | None) -> int | None:
    """Returns this process's number for that GPU, or None if it cannot see it."""
    return visible_gpus().index(gpu) if gpu in visible_gpus() else None
