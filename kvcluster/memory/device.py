"""GPU memory: a pool or a window, shared through CUDA IPC."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from kvcluster.config.sizes import format_size
from kvcluster.errors import PoolError, one_line
from kvcluster.memory.cuda import import_cupy, on_gpu, queue_copies
from kvcluster.memory.extents import Extent
from kvcluster.memory.gpus import visible_ordinal


def require_fit(pool_bytes: int, transfer_bytes: int, free_bytes: int, gpu: str) -> None:
    if pool_bytes + transfer_bytes > free_bytes:
        raise PoolError(
            f"a pool of {format_size(pool_bytes)}, with {format_size(transfer_bytes)} for NCCL "
            f"links and the window, does not fit on {gpu}, which has {format_size(free_bytes)} "
            "free; lower pool.size or transfer.max_nccl_links"
        )


def ordinal_of(gpu: str) -> int:
    if (ordinal := visible_ordinal(gpu)) is None:
        raise PoolError(f"cannot map the pool: {gpu} is not visible here; see CUDA_VISIBLE_DEVICES")
    return ordinal


def free_bytes_on(ordinal: int) -> int:
    with on_gpu(ordinal) as runtime:
        return int(runtime.memGetInfo()[0])


class DeviceMemory:
    """A `Medium` that this process uses from the GPU with the number `ordinal`."""

    batch_bytes = 2 << 20  # each batch waits for the device once

    def __init__(
        self, ordinal: int, pointer: int, num_bytes: int, release: Callable[[int], None]
    ) -> None:
        self.ordinal = ordinal
        self.pointer = pointer
        self.num_bytes = num_bytes
        self._idle_streams: list[Any] = []
        arguments = ordinal, release, pointer, self._idle_streams
        weakref.finalize(self, _release_on, *arguments).atexit = False

    @classmethod
    def allocate(cls, num_bytes: int, ordinal: int) -> "DeviceMemory":
        """The memory holds anything at first."""
        with on_gpu(ordinal) as runtime:
            try:
                # This is a plain cudaMalloc, since a caching allocator's cannot be exported.
                return cls(ordinal, runtime.malloc(num_bytes), num_bytes, runtime.free)
            except runtime.CUDARuntimeError as error:
                size = format_size(num_bytes)
                raise PoolError(f"cannot allocate {size} on the GPU: {one_line(error)}") from None

    @classmethod
    def open(cls, handle: bytes, num_bytes: int, ordinal: int) -> "DeviceMemory":
        """Maps another process's memory, which may be on another GPU than ours."""
        with on_gpu(ordinal) as runtime:
            try:
                pointer = runtime.ipcOpenMemHandle(handle)
            except runtime.CUDARuntimeError as error:
                raise PoolError(
                    f"cannot map the pool through CUDA IPC: {one_line(error)}"
                ) from None
        return cls(ordinal, pointer, num_bytes, runtime.ipcCloseMemHandle)

    def clear(self) -> None:
        with on_gpu(self.ordinal) as runtime:
            runtime.memset(self.pointer, 0, self.num_bytes)
            runtime.deviceSynchronize()

    def ipc_handle(self) -> bytes:
        with on_gpu(self.ordinal) as runtime:
            return bytes(runtime.ipcGetMemHandle(self.pointer))

    @contextmanager
    def readable(self, extents: Sequence[Extent]) -> Iterator[list[memoryview]]:
        locked, packed = self._stage(extents)
        self.copy(locked.ptr, packed, self.pointer, extents)
        yield _views(locked, packed)

    @contextmanager
    def writable(self, extents: Sequence[Extent]) -> Iterator[list[memoryview]]:
        locked, packed = self._stage(extents)
        yield _views(locked, packed)
        self.copy(self.pointer, extents, locked.ptr, packed)

    def copy(
        self, to: int, destination: Sequence[Extent], base: int, source: Sequence[Extent]
    ) -> None:
        """Has this GPU's copy engine copy between two addresses, on a stream of our own."""
        with on_gpu(self.ordinal):
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = import_cupy().cuda.Stream(non_blocking=True)
            try:
                queue_copies(stream.ptr, to, destination, base, source)
            finally:
                stream.synchronize()
            self._idle_streams.append(stream)

    def _stage(self, extents: Sequence[Extent]) -> tuple[Any, list[Extent]]:
        sizes = [extent.size for extent in extents]
        *starts, total = accumulate(sizes, initial=0)
        with on_gpu(self.ordinal):
            locked = import_cupy().cuda.alloc_pinned_memory(total)  # cupy keeps a pool of these
        return locked, list(map(Extent, starts, sizes))


def _views(locked: Any, packed: Iterable[Extent]) -> list[memoryview]:
    view = memoryview(locked).cast("B")
    return [view[offset : offset + size] for offset, size in packed]


def _release_on(
    ordinal: int, release: Callable[[int], None], pointer: int, streams: list[Any]
) -> None:
    with on_gpu(ordinal):
        streams.clear()  # here, since destroying one on a new thread would open a context on GPU 0
        release(pointer)
