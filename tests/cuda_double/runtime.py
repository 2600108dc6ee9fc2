# ruff: noqa: N802, N803, N816
"""`cupy.cuda.runtime`."""

import mmap
import os

import numpy as np

from tests.cuda_double.machine import Copy, Region, this_thread
from tests.cuda_double.queues import POISON, Work, bytes_at, queue_of

__all__ = [
    "CUDARuntimeError",
    "deviceSynchronize",
    "free",
    "getDevice",
    "hostRegister",
    "hostUnregister",
    "ipcCloseMemHandle",
    "ipcGetMemHandle",
    "ipcOpenMemHandle",
    "malloc",
    "memGetInfo",
    "memcpyAsync",
    "memcpyDefault",
    "memset",
    "setDevice",
    "streamSynchronize",
]

memcpyDefault = 4
_INVALID_VALUE, _OUT_OF_MEMORY, _NO_PEER_ACCESS = 1, 2, 217
_REGISTER_PORTABLE = 1


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def setDevice(device):
    this_thread().select(device)


def getDevice():
    return this_thread().gpu or 0


def memGetInfo():
    process, gpu = _caller()
    machine = process.machine
    used = sum(each.bytes_of("device") for each in machine.processes if each.gpu == gpu)
    return machine.gpu_bytes - used, machine.gpu_bytes


def malloc(size):
    """The memory is a file, so that another process can map it at an address of its own."""
    process, gpu = _caller()
    if size > memGetInfo()[0]:
        raise CUDARuntimeError(_OUT_OF_MEMORY)
    descriptor = os.memfd_create("gpu")
    os.ftruncate(descriptor, size)
    region = process.add(_map("device", descriptor, size, gpu))
    bytes_at(region.start, size)[:] = POISON
    return region.start


def free(ptr):
    _unmap(ptr, "device")


def ipcGetMemHandle(devPtr):
    process, handle = _caller()[0], os.urandom(64)
    process.machine.exports[handle] = process, _region_at(devPtr, "device")
    return handle


def ipcOpenMemHandle(handle, flags=1):
    process, gpu = _caller()
    exporter, region = process.machine.exports[handle]
    if exporter is process:
        raise process.misuse("opened its own IPC handle")
    is_freed = exporter.regions.get(region.start) is not region
    if is_freed or not process.machine.has_ipc:
        raise CUDARuntimeError(_INVALID_VALUE)
    if region.gpu != gpu and not process.machine.has_peer_access:
        raise CUDARuntimeError(_NO_PEER_ACCESS)
    return process.add(_map("mapped", os.dup(region.backing[0]), region.size, region.gpu)).start


def ipcCloseMemHandle(devPtr):
    _unmap(devPtr, "mapped")


def hostRegister(ptr, size, flags):
    process, _ = _caller()
    if flags != _REGISTER_PORTABLE:
        raise process.misuse(f"page-locked with the flags {flags}, which are not modelled")
    if process.region_of(ptr, size):
        raise process.misuse("page-locked the same memory twice")
    if process.bytes_of("locked") + size > process.machine.lockable_bytes:
        raise CUDARuntimeError(_OUT_OF_MEMORY)
    process.add(Region("locked", ptr, size))


def hostUnregister(ptr):
    del _caller()[0].regions[_region_at(ptr, "locked").start]


def memset(ptr, value, size):
    """It is asynchronous too, on the default stream."""
    _caller()[0].require_on_gpu(ptr, size, "memset")
    target = bytes_at(ptr, size)
    queue_of(0).add(Work(lambda: target.fill(value), [target]))


def memcpyAsync(dst, src, size, kind, stream):
    process, _ = _caller()
    if kind != memcpyDefault or not all(type(each) is int for each in (dst, src, size)):
        raise process.misuse("gave memcpyAsync arguments that are not modelled")
    if src < dst + size and dst < src + size:
        raise process.misuse("copied between ranges that overlap")
    ends = [process.region_of(address, size) for address in (src, dst)]
    process.copies.append(Copy(*(each.kind if each else "pageable" for each in ends), size))
    source, target = bytes_at(src, size), bytes_at(dst, size)
    queue_of(stream).add(Work(lambda: np.copyto(target, source), [target]))


def streamSynchronize(stream):
    queue_of(stream).synchronize()


def deviceSynchronize():
    for queue in list(_caller()[0].queues.values()):
        queue.synchronize()


def _caller():
    thread = this_thread()
    return thread.process, thread.context()


def _region_at(pointer, kind):
    process, _ = _caller()
    region = process.regions.get(pointer)
    if region is None or region.kind != kind:
        raise process.misuse(f"named an address at which no {kind} region starts")
    return region


def _map(kind, descriptor, size, gpu):
    array = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    return Region(kind, array.ctypes.data, size, gpu, (descriptor, array))


def _unmap(pointer, kind):
    """Like the real calls, it first waits for the whole device."""
    region = _region_at(pointer, kind)
    deviceSynchronize()
    del _caller()[0].regions[pointer]
    os.close(region.backing[0])
    region.backing = None
