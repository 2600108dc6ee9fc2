"""NCCL and the checksum kernel, through cupy. nccl_links.py decides when they are called."""

import time
from collections import deque
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from kvcluster.copy import kernels
from kvcluster.errors import TransferError
from kvcluster.memory.device import DeviceMemory, import_cupy
from kvcluster.memory.extents import Extent
from kvcluster.transport.nccl.fabric import finish

LINK_BYTES = 512 << 20
"""GPU memory to leave for each link. One took 454 MiB on an H200 with NCCL 2.28."""
_PIECES_PER_GROUP = 128
_GROUPS_IN_FLIGHT = 2
_WARM_UP_BYTES = 8 << 20  # large enough to use, and so to connect, every channel
_WARM_UP_S = 30.0


class CupyFabric:
    def __init__(self, memory: DeviceMemory) -> None:
        """Raises `TransferError` if NCCL is not installed."""
        self._memory = memory
        self._cupy = import_cupy()
        self._nccl = _import_nccl()
        with memory.current():
            self._stream = self._cupy.cuda.Stream(non_blocking=True)

    def unique_id(self) -> bytes:
        with self._memory.current():
            return bytes(self._nccl.get_unique_id())

    def join(self, unique_id: bytes, rank: int) -> "_CupyCommunicator":
        with self._memory.current():
            raw = self._nccl.NcclCommunicator(2, unique_id, rank)
            communicator = _CupyCommunicator(self._nccl, raw, 1 - rank, self._memory, self._stream)
            try:
                # The first exchange in each direction connects and blocks: have it here, where
                # no request waits. The first checksum compiles its kernel.
                scratch = self._cupy.cuda.Memory(_WARM_UP_BYTES)
                for sender in (0, 1):
                    communicator.post_at(scratch.ptr, [Extent(0, _WARM_UP_BYTES)], rank == sender)
                    finish(communicator, time.monotonic() + _WARM_UP_S)
                self.checksums([b""], [Extent(0, 8)])
            except BaseException:
                communicator.abort()  # or collecting it would call destroy, which can hang
                raise
        return communicator

    def checksums(self, keys: Sequence[bytes], pages: Sequence[Extent]) -> list[int]:
        launch = kernels.checksum_launch(keys, pages)
        with self._memory.current(), self._stream:
            sums = self._cupy.zeros(len(pages), np.uint64)
            arguments = (np.uint64(self._memory.pointer), self._cupy.asarray(launch.table), sums)
            kernels.compiled(launch.kernel)(launch.grid, (kernels.THREADS,), arguments)
            return list(sums.get().tolist())


class _CupyCommunicator:
    """Feeds NCCL a few groups at a time. With its queues full, `groupEnd` would wait for the
    peer, where no deadline can reach it.
    """

    def __init__(self, nccl: Any, raw: Any, peer: int, memory: DeviceMemory, stream: Any) -> None:
        self._nccl = nccl
        self._raw = raw
        self._peer = peer
        self._memory = memory
        self._stream = stream
        self._waiting: deque[tuple[Any, int, Sequence[Extent]]] = deque()
        self._in_flight: deque[Any] = deque()  # an event after each group

    def post(self, pieces: Sequence[Extent], sending: bool) -> None:
        self.post_at(self._memory.pointer, pieces, sending)

    def post_at(self, base: int, pieces: Sequence[Extent], sending: bool) -> None:
        operation = self._raw.send if sending else self._raw.recv
        for start in range(0, len(pieces), _PIECES_PER_GROUP):
            self._waiting.append((operation, base, pieces[start : start + _PIECES_PER_GROUP]))
        self.is_done()

    def is_done(self) -> bool:
        with self._memory.current():
            while self._in_flight and self._in_flight[0].done:
                self._in_flight.popleft()
            self._raw.check_async_error()  # second: a group also ends when the link fails
            while self._waiting and len(self._in_flight) < _GROUPS_IN_FLIGHT:
                self._post_group(*self._waiting.popleft())
                self._in_flight.append(self._stream.record())
        return not self._in_flight

    def abort(self) -> None:
        with self._memory.current():
            self._raw.abort()
            self._stream.synchronize()

    def _post_group(self, operation: Any, base: int, pieces: Sequence[Extent]) -> None:
        self._nccl.groupStart()
        try:
            for offset, size in pieces:
                operation(base + offset, size, self._nccl.NCCL_UINT8, self._peer, self._stream.ptr)
        finally:
            self._nccl.groupEnd()


def _import_nccl() -> Any:
    nccl = import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise TransferError("cupy cannot load NCCL; install nvidia-nccl-cu12 or -cu13", "nccl")
    return nccl
