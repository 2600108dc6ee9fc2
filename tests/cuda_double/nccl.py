# ruff: noqa: N802, N803
"""`cupy.cuda.nccl`. Messages have no tags, and neither end finishes until both have posted."""

import os
from collections import deque

from tests.cuda_double.machine import this_thread
from tests.cuda_double.queues import Work, bytes_at, queue_of

__all__ = [
    "NCCL_UINT8",
    "NcclCommunicator",
    "NcclError",
    "available",
    "get_unique_id",
    "groupEnd",
    "groupStart",
]

available = True
NCCL_UINT8 = 1
_JOIN_S = 60


class NcclError(RuntimeError):
    pass


def get_unique_id():
    this_thread().context()
    return os.urandom(128)


def groupStart():
    this_thread().nccl_group = []


def groupEnd():
    thread = this_thread()
    posts, thread.nccl_group = thread.nccl_group, None
    with thread.process.machine.changed:
        for post in posts:
            post()


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        """Blocks until the other rank has joined."""
        self._process = process = this_thread().process
        self._gpu, self._rank = this_thread().context(), rank
        self._sent = deque()
        self._is_aborted = False
        with process.machine.changed:
            self._ends = process.machine.joins.setdefault(commId, {})
            if ndev != 2 or rank in self._ends:
                raise process.misuse(f"joined as rank {rank} of {ndev}, which is not free")
            self._ends[rank] = self
            process.communicators.add(self)
            process.machine.changed.notify_all()
            if not process.machine.changed.wait_for(lambda: len(self._ends) == 2, _JOIN_S):
                raise process.misuse("joined a communicator to which no peer came")
        self._peer = self._ends[1 - rank]

    def send(self, sendbuf, count, datatype, peer, stream):
        source, queue = self._checked(sendbuf, count, datatype, peer, stream)

        def post():
            reached, taken = queue.add(Work()), []
            queue.add(Work(is_ready=lambda: taken or self._is_broken()))
            self._sent.append((lambda: queue.advance(reached), source, taken))

        this_thread().nccl_group.append(post)

    def recv(self, recvbuf, count, datatype, peer, stream):
        target, queue = self._checked(recvbuf, count, datatype, peer, stream)
        arriving = self._peer._sent

        def is_ready():
            return self._is_broken() or (arriving and arriving[0][0]())

        def take():
            if self._is_broken():
                return
            _, source, taken = arriving.popleft()
            taken.append(True)
            if len(source) != count:
                raise self._process.misuse(f"received {len(source)} bytes into {count}")
            target[:] = source

        this_thread().nccl_group.append(lambda: queue.add(Work(take, [target], is_ready)))

    def check_async_error(self):
        if self._peer._is_aborted:
            raise NcclError("remote process exited or there was a network error")

    def abort(self):
        with self._process.machine.changed:
            self._is_aborted = True
            self._process.communicators.discard(self)
            self._process.machine.changed.notify_all()

    def _is_broken(self):
        """A transfer then ends, and has delivered nothing."""
        return self._is_aborted or self._peer._is_aborted

    def _checked(self, address, count, datatype, peer, stream):
        process, thread = self._process, this_thread()
        if self._is_aborted or thread.process is not process or thread.context() != self._gpu:
            raise process.misuse("used a communicator that is aborted, or is not this GPU's")
        if (datatype, peer) != (NCCL_UINT8, 1 - self._rank) or thread.nccl_group is None:
            raise process.misuse("posted something other than bytes for its peer, in a group")
        process.require_on_gpu(address, count, "NCCL")
        return bytes_at(address, count), queue_of(stream)
