"""NCCL and the checksum kernel, through cupy. links.py decides when they are called."""

import time
from collections import deque
from collections.abc import Sequence
from importlib import import_module
from typing import Any, cast

import numpy as np

from kvcluster.copy import kernels
from kvcluster.errors import TransferError
from kvcluster.memory.cuda import import_cupy, on_gpu
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import Extent
from kvcluster.memory.medium import Medium, Slots
from kvcluster.transport.nccl.fabric import finish

LINK_BYTES = 512 << 20
"""GPU memory to leave for each link. One took 454 MiB on an H200 with NCCL 2.28."""
_PIECES_PER_GROUP = 128
_GROUPS_IN_FLIGHT = 2
_WARM_UP_BYTES = 8 << 20  # large enough to use, and so to connect, every channel
_WARM_UP_S = 30.0
_streams: list[Any] = []
"""Each fabric's is kept, since destroying it on a new thread would open a context on GPU 0."""


class CupyFabric:
    def __init__(self, ordinal: int) -> None:
        """Raises `TransferError` if NCCL is not installed."""
        self._ordinal = ordinal
        self._cupy = import_cupy()
        self._nccl = _import_nccl()
        with on_gpu(ordinal):
            self._stream = self._cupy.cuda.Stream(non_blocking=True)
        _streams.append(self._stream)

    def unique_id(self) -> bytes:
        with on_gpu(self._ordinal):
            return bytes(self._nccl.get_unique_id())

    def join(self, unique_id: bytes, rank: int) -> "_CupyCommunicator":
        with on_gpu(self._ordinal):
            raw = self._nccl.NcclCommunicator(2, unique_id, rank)
            communicator = _CupyCommunicator(self._nccl, raw, 1 - rank, self._ordinal, self._stream)
            try:
                # The first exchange in each direction connects and blocks: have it here, where
                # no request waits. The first checksum compiles its kernel.
                scratch = self.allocate(_WARM_UP_BYTES)
                for sender in (0, 1):
                    communicator.post(scratch, [Extent(0, _WARM_UP_BYTES)], rank == sender)
                    finish(communicator, time.monotonic() + _WARM_UP_S)
                self.checksums([b""], Slots(scratch, [0], 8))
            except BaseException:
                communicator.abort()  # or collecting it would call destroy, which can hang
                raise
        return communicator

    def reaches(self, medium: Medium) -> bool:
        return isinstance(medium, DeviceMemory)

    def allocate(self, num_bytes: int) -> DeviceMemory:
        return DeviceMemory.allocate(num_bytes, self._ordinal)

    def checksums(self, keys: Sequence[bytes], pages: Slots) -> list[int]:
        launch = kernels.checksum_launch(keys, pages.offsets, pages.page_bytes)
        base = np.uint64(cast(DeviceMemory, pages.medium).pointer)
        with on_gpu(self._ordinal), self._stream:
            sums = self._cupy.zeros(len(keys), np.uint64)
            arguments = (base, self._cupy.asarray(launch.table), sums)
            kernels.compiled(launch.kernel)(launch.grid, (kernels.THREADS,), arguments)
            return list(sums.get().tolist())


class _CupyCommunicator:
    """Feeds NCCL a few groups at a time. With its queues full, `groupEnd` would wait for the
    peer, where no deadline can reach it.
    """

    def __init__(self, nccl: Any, raw: Any, peer: int, ordinal: int, stream: Any) -> None:
        self._nccl = nccl
        self._raw = raw
        self._peer = peer
        self._ordinal = ordinal
        self._stream = stream
        self._waiting: deque[tuple[Any, int, Sequence[Extent]]] = deque()
        self._in_flight: deque[Any] = deque()  # an event after each group

    def post(self, medium: Medium, pieces: Sequence[Extent], sending: bool) -> None:
        base = cast(DeviceMemory, medium).pointer
        operation = self._raw.send if sending else self._raw.recv
        for start in range(0, len(pieces), _PIECES_PER_GROUP):
            self._waiting.append((operation, base, pieces[start : start + _PIECES_PER_GROUP]))
        self.is_done()

    def is_done(self) -> bool:
        with on_gpu(self._ordinal):
            while self._in_flight and self._in_flight[0].done:
                self._in_flight.popleft()
            self._raw.check_async_error()  # second: a group also ends when the link fails
            while self._waiting and len(self._in_flight) < _GROUPS_IN_FLIGHT:
                self._post_group(*self._waiting.popleft())
                self._in_flight.append(self._stream.record())
        return not self._in_flight

    def abort(self) -> None:
        with on_gpu(self._ordinal):
            self._raw.abort()
            self._stream.synchronize()
            self._in_flight.clear()  # events too must be destroyed on their own GPU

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
