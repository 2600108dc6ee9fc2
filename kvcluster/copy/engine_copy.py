"""Copies between a mapped pool and an engine's tensors, in the engine's own process."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from kvcluster.copy import host_copy, kernels
from kvcluster.copy.planes import StridedBytes
from kvcluster.memory.device import DeviceMemory, import_cupy
from kvcluster.memory.extents import Extent, PageShape
from kvcluster.memory.gpus import visible_gpus
from kvcluster.memory.host import HostBuffer
from kvcluster.memory.relay import Relay

_STAGED_BYTES = 64 << 20
_RELAYED_BYTES = 4 << 20

Reachable = HostBuffer | DeviceMemory | Relay


def copy_pages(
    memory: Reachable,
    planes: Sequence[torch.Tensor],
    offsets: Sequence[int],
    blocks: Sequence[int],
    *,
    to_pool: bool,
    page: PageShape | None = None,
) -> None:
    """Block `blocks[i]` of the planes is the page at `offsets[i]`, which by default they fill.

    On a GPU it runs after the work on torch's current stream. It returns, or raises, only
    when the device has finished.
    """
    if not offsets:
        return
    page = page or PageShape.packed(plane[0].nbytes for plane in planes)
    device = (
        torch.device("cuda", memory.device.id)
        if isinstance(memory, DeviceMemory)
        else torch.device("cpu")
    )
    if isinstance(memory, Relay):
        _copy_relayed(memory, planes, offsets, blocks, to_pool, page)
    elif any(plane.device != device or plane.stride(-1) != 1 for plane in planes):
        _copy_staged(memory, device, planes, offsets, blocks, to_pool, page)
    elif isinstance(memory, DeviceMemory):
        _launch(memory, device, planes, offsets, blocks, to_pool, page)
    else:
        arrays = [plane.view(torch.uint8).numpy() for plane in planes]
        host_copy.copy_pages(memory.array, arrays, offsets, blocks, to_pool, page)


def current_gpu() -> str | None:
    """The UUID of the GPU that torch is using in this thread."""
    return visible_gpus()[torch.cuda.current_device()] if torch.cuda.is_available() else None


def side_stream(gpu: int | None) -> AbstractContextManager[object]:
    """For another thread to enter. Its copies follow the work queued here so far, and no later."""
    if gpu is None:
        return nullcontext()
    # Torch hands out a few streams of each priority in turn, and an engine's are of the default.
    stream = torch.cuda.Stream(gpu, priority=-1)
    stream.wait_stream(torch.cuda.current_stream(gpu))
    return _on_stream(stream)


@contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    torch.cuda.set_device(stream.device)  # or a new thread would open a context on GPU 0
    with torch.cuda.stream(stream):
        yield


def strided_bytes(plane: torch.Tensor) -> StridedBytes:
    size = plane.element_size()
    blocks, tokens, heads, width = plane.shape
    block_stride, token_stride, head_stride, _ = plane.stride()
    return StridedBytes(
        plane.data_ptr(),
        (blocks, tokens, heads, width * size),
        (block_stride * size, token_stride * size, head_stride * size),
    )


def _launch(
    memory: DeviceMemory,
    device: torch.device,
    planes: Sequence[torch.Tensor],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    launch = kernels.copy_launch(
        [strided_bytes(plane) for plane in planes], offsets, blocks, page.starts
    )
    stream = torch.cuda.current_stream(device)
    table = torch.from_numpy(launch.table).to(device)
    addresses = (memory.pointer, table.data_ptr(), table.data_ptr() + launch.pages_at)
    try:
        with (
            memory.current(),
            import_cupy().cuda.Stream.from_external(_Borrowed(stream.cuda_stream)),
        ):
            arguments = (*map(np.uint64, addresses), np.int32(to_pool))
            kernels.compiled(launch.kernel)(launch.grid, (kernels.THREADS,), arguments)
    finally:
        stream.synchronize()


class _Borrowed:
    """The CUDA stream protocol, which older torch streams do not speak."""

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


def _copy_relayed(
    relay: Relay,
    planes: Sequence[torch.Tensor],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    """Through a few pages of our own. Only the planes' parts of a page move."""
    parts = [Extent(at, plane[0].nbytes) for at, plane in zip(page.starts, planes, strict=True)]
    if sum(part.size for part in parts) == page.size:
        parts = [Extent(0, page.size)]

    def within(pages: Sequence[int]) -> list[Extent]:
        return [Extent(offset + start, size) for offset in pages for start, size in parts]

    step = min(max(_RELAYED_BYTES // page.size, 1), len(offsets))
    stage = HostBuffer(mmap.mmap(-1, step * page.size, mmap.MAP_PRIVATE))
    for first in range(0, len(offsets), step):
        some, ids = offsets[first : first + step], blocks[first : first + step]
        staged = range(0, len(some) * page.size, page.size)
        if to_pool:
            copy_pages(stage, planes, staged, ids, to_pool=True, page=page)
        with stage.readable(within(staged)) as views:
            relay.move(within(some), views, to_pool)
        if not to_pool:
            copy_pages(stage, planes, staged, ids, to_pool=False, page=page)


def _copy_staged(
    memory: Reachable,
    device: torch.device,
    planes: Sequence[torch.Tensor],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    """For tensors on another device than the pool, or with a strided last axis."""
    # As integers, since torch cannot index every fp8 type.
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    planes = [plane.view(integers[plane.element_size()]) for plane in planes]
    step = max(_STAGED_BYTES // sum(plane[0].nbytes for plane in planes), 1)
    for start in range(0, len(offsets), step):
        some, ids = offsets[start : start + step], list(blocks[start : start + step])
        staged = [torch.empty(len(ids), *p.shape[1:], dtype=p.dtype, device=device) for p in planes]
        if to_pool:
            for stage, plane in zip(staged, planes, strict=True):
                stage.copy_(plane[ids])
        copy_pages(memory, staged, some, range(len(ids)), to_pool=to_pool, page=page)
        if not to_pool:
            for stage, plane in zip(staged, planes, strict=True):
                with torch.inference_mode(plane.is_inference()):
                    plane[ids] = stage.to(plane.device)
    for gpu in {plane.device for plane in planes if plane.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()
