"""Copies between pages and an engine's GPU tensors, on the stream that the caller names.

Both functions return, or raise, only when the device has finished.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from kvcluster.copy import kernels
from kvcluster.copy.planes import StridedBytes, plane_extents, plane_spans
from kvcluster.memory.cuda import import_cupy, on_gpu, queue_copies
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import PageShape
from kvcluster.memory.host import HostBuffer

_STAGE_BYTES = 32 << 20
_PAGE_ROW_BYTES = 16  # a page's offset and its block, in a launch's table
_idle_stages: defaultdict[int, list[DeviceMemory]] = defaultdict(list)
"""By GPU. Torch's allocator would keep one such buffer for every stream that had used one."""


def copy_device_pages(
    memory: DeviceMemory,
    stream: int,
    planes: Sequence[StridedBytes],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    """One kernel launch copies all planes of all pages."""
    launch = kernels.copy_launch(planes, offsets, blocks, page)
    with _launcher(memory, stream, launch, to_pool) as run:
        run(0, len(offsets))


def copy_host_pages(
    host: HostBuffer,
    ordinal: int,
    stream: int,
    planes: Sequence[StridedBytes],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    """The copy engine moves each batch over the bus, to or from a small stage in GPU memory.

    A kernel that read host memory itself would occupy the GPU for as long as the bus took.
    """
    step = max(_STAGE_BYTES // page.size, 1)
    staged = [number % step * page.size for number in range(len(offsets))]
    launch = kernels.copy_launch(planes, staged, blocks, page)
    sizes = plane_spans(planes, page)
    with (
        _stage(ordinal, step * page.size) as stage,
        _launcher(stage, stream, launch, to_pool) as run,
    ):
        for first in range(0, len(offsets), step):
            batch = slice(first, first + step)
            near, far = plane_extents(staged[batch], offsets[batch], page, sizes)
            if to_pool:
                run(first, len(staged[batch]))
                queue_copies(stream, host.pointer, far, stage.pointer, near)
            else:
                queue_copies(stream, stage.pointer, near, host.pointer, far)
                run(first, len(staged[batch]))


@contextmanager
def _launcher(
    memory: DeviceMemory, stream: int, launch: kernels.Launch, to_pool: bool
) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that queues the kernel for so many of the launch's pages, from a first."""
    cupy = import_cupy()
    with on_gpu(memory.ordinal) as runtime, cupy.cuda.Stream.from_external(_Borrowed(stream)):
        table = cupy.asarray(launch.table)

        def run(first: int, count: int) -> None:
            pages = table.data.ptr + launch.pages_at + first * _PAGE_ROW_BYTES
            addresses = map(np.uint64, (memory.pointer, table.data.ptr, pages))
            grid, arguments = (count, launch.grid[1]), (*addresses, np.int32(to_pool))
            kernels.compiled(launch.kernel)(grid, (kernels.THREADS,), arguments)

        try:
            yield run
        finally:
            runtime.streamSynchronize(stream)


@contextmanager
def _stage(ordinal: int, num_bytes: int) -> Iterator[DeviceMemory]:
    try:
        stage = _idle_stages[ordinal].pop()
    except IndexError:
        stage = None
    if stage is None or stage.num_bytes < num_bytes:
        stage = DeviceMemory.allocate(max(num_bytes, _STAGE_BYTES), ordinal)
    yield stage
    _idle_stages[ordinal].append(stage)


class _Borrowed:
    """The CUDA stream protocol, which older torch streams do not speak."""

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer
