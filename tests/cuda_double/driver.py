# ruff: noqa: N802
"""`cupy.cuda.driver`, and the calls into `libcuda` that list the GPUs."""

from tests.cuda_double.machine import this_thread

__all__ = ["ctxGetCurrent", "ctxSetCurrent"]

_FIRST_CONTEXT = 0xC000


def ctxGetCurrent():
    gpu = this_thread().gpu
    return 0 if gpu is None else _FIRST_CONTEXT + gpu


def ctxSetCurrent(ctx):
    thread, gpu = this_thread(), ctx - _FIRST_CONTEXT if ctx else None
    if ctx and gpu not in thread.process.contexts:
        raise thread.process.misuse("selected a context that it does not have")
    thread.gpu = gpu


class Library:
    """Each call returns 0 for success, and none opens a context."""

    def __init__(self, machine):
        self._uuids = machine.uuids

    def cuInit(self, flags):
        return 0

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self._uuids)
        return 0

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal
        return 0

    def cuDeviceGetUuid_v2(self, raw, device):
        raw.raw = self._uuids[device.value].bytes
        return 0
