"""A pool in GPU memory, shared through CUDA IPC."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from kvcluster.config.sizes import format_size
from kvcluster.errors import PoolError, one_line
from kvcluster.memory.extents import Extent, joint_pieces
from kvcluster.memory.gpus import visible_gpus
from kvcluster.memory.host import HostBuffer

_REGISTER_PORTABLE = 1


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise PoolError(
            "a GPU pool needs cupy; install kvcluster's cuda12 or cuda13 extra"
        ) from None
    return cupy


def require_fit(pool_bytes: int, link_bytes: int, free_bytes: int, gpu: str) -> None:
    if pool_bytes + link_bytes > free_bytes:
        raise PoolError(
            f"a pool of {format_size(pool_bytes)}, with {format_size(link_bytes)} for NCCL links, "
            f"does not fit on {gpu}, which has {format_size(free_bytes)} free; "
            "lower pool.size or transfer.max_nccl_links"
        )


class DeviceMemory:
    """Every method returns only when the device has finished, also when it raises."""

    batch_bytes = 2 << 20  # for a socket: each batch waits for the device once

    def __init__(
        self, device: Any, pointer: int, num_bytes: int, release: Callable[[int], None]
    ) -> None:
        self.device = device
        self.pointer = pointer
        self.num_bytes = num_bytes
        self._cuda = import_cupy().cuda
        self._idle_streams: list[Any] = []
        weakref.finalize(self, _release_on, device.id, release, pointer).atexit = False

    @classmethod
    def allocate(cls, num_bytes: int, gpu: str, link_bytes: int) -> "DeviceMemory":
        runtime = import_cupy().cuda.runtime
        with _device(gpu) as device:
            require_fit(num_bytes, link_bytes, runtime.memGetInfo()[0], gpu)
            # Plain cudaMalloc: a caching allocator's segments cannot be exported.
            memory = cls(device, runtime.malloc(num_bytes), num_bytes, runtime.free)
            runtime.memset(memory.pointer, 0, num_bytes)
            runtime.deviceSynchronize()
        return memory

    @classmethod
    def open(cls, handle: bytes, num_bytes: int, gpu: str) -> "DeviceMemory":
        """Maps another process's pool for use from `gpu`, which need not be the GPU it is on."""
        runtime = import_cupy().cuda.runtime
        with _device(gpu) as device:
            try:
                pointer = runtime.ipcOpenMemHandle(handle)
            except runtime.CUDARuntimeError as error:
                raise PoolError(
                    f"cannot map the pool through CUDA IPC: {one_line(error)}"
                ) from None
        return cls(device, pointer, num_bytes, runtime.ipcCloseMemHandle)

    def current(self) -> Any:
        """A context that selects the pool's device. cupy's own cannot be shared by threads."""
        return self._cuda.Device(self.device.id)

    def ipc_handle(self) -> bytes:
        with self.current():
            return bytes(self._cuda.runtime.ipcGetMemHandle(self.pointer))

    def copy_from(
        self,
        other: "DeviceMemory | HostBuffer",
        source: Sequence[Extent],
        destination: Sequence[Extent],
    ) -> None:
        self._copy(self.pointer, destination, other.pointer, source)

    def copy_to(
        self, host: HostBuffer, source: Sequence[Extent], destination: Sequence[Extent]
    ) -> None:
        self._copy(host.pointer, destination, self.pointer, source)

    def pin(self, host: HostBuffer) -> None:
        """Page-locks the buffer for as long as it lives, so that the copy engine can reach it."""
        runtime, array = self._cuda.runtime, host.array
        with self.current():
            try:
                runtime.hostRegister(host.pointer, host.num_bytes, _REGISTER_PORTABLE)
            except runtime.CUDARuntimeError as error:
                raise PoolError(
                    f"cannot pin a host tier of {format_size(host.num_bytes)}: "
                    f"{one_line(error)}; lower pool.host_size"
                ) from None

        def unpin(_: int) -> None:
            runtime.hostUnregister(array.ctypes.data)  # `array` keeps it mapped until now

        weakref.finalize(host, _release_on, self.device.id, unpin, host.pointer).atexit = False

    @contextmanager
    def readable(self, pages: Sequence[Extent]) -> Iterator[list[memoryview]]:
        """A copy of the pages in pinned memory, for a socket to read."""
        pinned, packed = self._stage(pages)
        self._copy(pinned.ptr, packed, self.pointer, pages)
        yield _views(pinned, packed)

    @contextmanager
    def writable(self, pages: Sequence[Extent]) -> Iterator[list[memoryview]]:
        """Pinned memory for a socket to fill, which then goes to the pages."""
        pinned, packed = self._stage(pages)
        yield _views(pinned, packed)
        self._copy(self.pointer, pages, pinned.ptr, packed)

    def _stage(self, pages: Sequence[Extent]) -> tuple[Any, list[Extent]]:
        *starts, total = accumulate((page.size for page in pages), initial=0)
        with self.current():
            pinned = self._cuda.alloc_pinned_memory(total)  # from cupy's pool of such buffers
        return pinned, [Extent(start, page.size) for start, page in zip(starts, pages, strict=True)]

    def _copy(
        self, to: int, destination: Sequence[Extent], base: int, source: Sequence[Extent]
    ) -> None:
        """Uses the copy engine, which takes no compute from an engine on the same GPU."""
        runtime = self._cuda.runtime
        with self.current():
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = self._cuda.Stream(non_blocking=True)
            try:
                for (origin, size), (target, _) in joint_pieces(source, destination):
                    runtime.memcpyAsync(
                        to + target, base + origin, size, runtime.memcpyDefault, stream.ptr
                    )
            finally:
                stream.synchronize()
            self._idle_streams.append(stream)


def _device(gpu: str) -> Any:
    if gpu not in visible_gpus():
        raise PoolError(f"cannot map the pool: {gpu} is not visible here; see CUDA_VISIBLE_DEVICES")
    return import_cupy().cuda.Device(visible_gpus().index(gpu))


def _views(pinned: Any, packed: Iterable[Extent]) -> list[memoryview]:
    view = memoryview(pinned).cast("B")
    return [view[offset : offset + size] for offset, size in packed]


def _release_on(ordinal: int, release: Callable[[int], None], pointer: int) -> None:
    with import_cupy().cuda.Device(ordinal):
        release(pointer)
