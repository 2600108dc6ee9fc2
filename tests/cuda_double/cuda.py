"""`cupy.cuda`: devices, streams, events and pinned memory."""

import contextlib
import sys
import weakref

import numpy as np

from tests.cuda_double import driver, runtime
from tests.cuda_double.machine import MisuseError, Region, running_thread, this_thread
from tests.cuda_double.queues import POISON, Work, new_stream, queue_of

__all__ = ["Device", "Event", "Stream", "alloc_pinned_memory", "driver", "runtime"]

_ALIGNMENT = 256


class Device:
    def __init__(self, device=None):
        self._device = runtime.getDevice() if device is None else device

    def __enter__(self):
        self._earlier = runtime.getDevice()
        runtime.setDevice(self._device)
        return self

    def __exit__(self, *args):
        runtime.setDevice(self._earlier)


class _Destroyed:
    """Destroying a stream or an event is a runtime call, on whichever thread drops it."""

    _owner = None

    def __del__(self, is_exiting=sys.is_finalizing):
        if self._owner is None or is_exiting():
            return
        thread = running_thread()
        is_own = thread is not None and thread.process is self._owner
        on_thread = contextlib.nullcontext() if is_own else self._owner.new_thread()
        with on_thread, contextlib.suppress(MisuseError):  # the machine has kept it
            this_thread().context()


class Event(_Destroyed):
    def __init__(self):
        this_thread().context()
        self._owner = this_thread().process
        self._queue = self._work = None
        self._was_asked = False

    @property
    def done(self):
        """It is never done when it is first asked."""
        this_thread().context()
        was_asked, self._was_asked = self._was_asked, True
        return was_asked and self._queue.advance(self._work)


class Stream(_Destroyed):
    def __init__(self, null=False, non_blocking=False):
        thread = this_thread()
        if null or not non_blocking:
            raise thread.process.misuse("made a stream that waits for the default one")
        self.ptr = new_stream(thread.context())
        self.device_id = thread.gpu
        self._owner = thread.process

    @classmethod
    def from_external(cls, obj):
        stream = cls.__new__(cls)
        version, stream.ptr = obj.__cuda_stream__()
        assert version == 0
        stream.device_id = -1
        return stream

    def __enter__(self):
        if self.device_id not in (-1, runtime.getDevice()):
            raise this_thread().process.misuse("entered a stream of another GPU")
        this_thread().cupy_streams.append(self.ptr)
        return self

    def __exit__(self, *args):
        this_thread().cupy_streams.pop()

    def synchronize(self):
        runtime.streamSynchronize(self.ptr)

    def record(self, event=None):
        event = event or Event()
        event._queue = queue_of(self.ptr)
        event._work = event._queue.add(Work())
        return event


class _Pinned(np.ndarray):
    @property
    def ptr(self):
        return self.ctypes.data


def alloc_pinned_memory(size):
    """As from cupy's pool, it is rounded up, and its buffer is of signed bytes."""
    this_thread().context()
    return collected_memory("pinned", -(-size // 512) * 512, None).view(np.int8).view(_Pinned)


def collected_memory(kind, size, gpu):
    """Returns poisoned bytes that are a region of this process until their last view goes."""
    process, raw = this_thread().process, np.full(size + _ALIGNMENT, POISON, np.uint8)
    array = raw[-raw.ctypes.data % _ALIGNMENT :][:size]
    if size:
        region = process.add(Region(kind, array.ctypes.data, size, gpu))
        weakref.finalize(raw, process.regions.pop, region.start)
    return array


def current_queue():
    """Returns the queue of the stream that cupy is using in this thread."""
    return queue_of([0, *this_thread().cupy_streams][-1])
