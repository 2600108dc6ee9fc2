"""What a stream has queued. Nothing runs until somebody waits for it."""

import ctypes
import itertools
from collections import deque

import numpy as np

from tests.cuda_double.machine import this_thread

POISON = 0xDB
_HANG_S = 60
_handles = itertools.count(0x1000)


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Work:
    """`targets` are the arrays that `run` writes. They hold poison while it waits."""

    def __init__(self, run=lambda: None, targets=(), is_ready=lambda: True):
        self.run = run
        self.targets = targets
        self.is_ready = is_ready
        self.is_done = False
        self._covered = []

    def poison(self):
        self._covered = [(target, target.copy()) for target in self.targets]
        for target in self.targets:
            target[...] = POISON

    def uncover(self):
        """Earlier work on the stream may still have to read what was there."""
        while self._covered:
            target, earlier = self._covered.pop()
            target[...] = earlier


class Queue:
    def __init__(self, process, gpu):
        self.process = process
        self.gpu = gpu
        self.waiting = deque()
        self._changed = process.machine.changed

    def add(self, work):
        with self._changed:
            work.poison()
            self.waiting.append(work)
            self._changed.notify_all()
        return work

    def advance(self, last):
        """Runs what can run, up to and including `last`. Returns whether that is done."""
        with self._changed:
            if last.is_done:
                return True
            for work in reversed(self.waiting):
                work.uncover()
            while not last.is_done and self.waiting[0].is_ready():
                work = self.waiting.popleft()
                work.run()
                work.is_done = True
                self._changed.notify_all()
            for work in self.waiting:
                work.poison()
            return last.is_done

    def synchronize(self):
        with self._changed:
            last = self.add(Work())
            if not self._changed.wait_for(lambda: self.advance(last), _HANG_S):
                raise self.process.misuse("waited for a stream that will never finish")


def new_stream(gpu):
    """Returns the handle of a stream that does not wait for the default one."""
    process, handle = this_thread().process, next(_handles)
    process.queues[handle] = Queue(process, gpu)
    return handle


def queue_on(gpu, handle):
    """The handle 0 names that GPU's default stream."""
    process = this_thread().process
    if not handle:
        return process.queues.setdefault(("default", gpu), Queue(process, gpu))
    if handle not in process.queues:
        raise process.misuse("used a stream that it does not have")
    return process.queues[handle]


def queue_of(handle):
    return queue_on(this_thread().context(), handle)
