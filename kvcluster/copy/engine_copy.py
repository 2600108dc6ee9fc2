"""Copies between a shard's mapped media and an engine's tensors, in the engine's own process."""

import mmap
from collections.abc import Sequence

import torch

from kvcluster.copy import gpu_copy, host_copy, torch_cuda
from kvcluster.copy.planes import StridedBytes, plane_extents, plane_spans
from kvcluster.errors import PoolError
from kvcluster.memory.device import DeviceMemory
from kvcluster.memory.extents import PageShape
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
    gpu: int | None = None,
) -> None:
    """Block `blocks[i]` of the planes is the page at `offsets[i]`, which by default they fill.

    `gpu` is the number of the shard's GPU, whose copy engine reaches a host tier. On a GPU the copy
    runs after the work on torch's current stream. It returns, or raises, only when that is done.
    """
    if not offsets:
        return
    page = page or PageShape.packed(plane[0].nbytes for plane in planes)
    if isinstance(memory, Relay):
        _copy_relayed(memory, planes, offsets, blocks, to_pool, page)
        return
    if isinstance(memory, DeviceMemory):
        gpu = memory.ordinal
    elif torch_cuda.ordinal_of(planes[0]) != gpu:
        gpu = None
    if any(torch_cuda.ordinal_of(plane) != gpu or plane.stride(-1) != 1 for plane in planes):
        _copy_staged(memory, gpu, planes, offsets, blocks, to_pool, page)
    elif gpu is not None:
        stream, strided = torch_cuda.current_stream(gpu), list(map(strided_bytes, planes))
        if isinstance(memory, DeviceMemory):
            gpu_copy.copy_device_pages(memory, stream, strided, offsets, blocks, to_pool, page)
        else:
            gpu_copy.copy_host_pages(memory, gpu, stream, strided, offsets, blocks, to_pool, page)
    elif isinstance(memory, HostBuffer):
        _copy_on_host(memory, planes, offsets, blocks, to_pool, page)


def strided_bytes(plane: torch.Tensor) -> StridedBytes:
    size = plane.element_size()
    blocks, tokens, heads, width = plane.shape
    block_stride, token_stride, head_stride, _ = plane.stride()
    return StridedBytes(
        plane.data_ptr(),
        (blocks, tokens, heads, width * size),
        (block_stride * size, token_stride * size, head_stride * size),
    )


def _copy_on_host(
    memory: HostBuffer,
    planes: Sequence[torch.Tensor],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    if not all(plane.is_cpu and plane.data_ptr() for plane in planes):
        raise PoolError("a tensor has no bytes in host memory")
    if host_copy.is_compiled():
        strided = list(map(strided_bytes, planes))
        host_copy.copy_strided(memory.array, strided, offsets, blocks, to_pool, page)
    else:
        arrays = [plane.view(torch.uint8).numpy() for plane in planes]
        host_copy.copy_pages(memory.array, arrays, offsets, blocks, to_pool, page)


def _copy_relayed(
    relay: Relay,
    planes: Sequence[torch.Tensor],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    """Goes through a few pages of our own. Only the planes' parts of a page move."""
    step = min(max(_RELAYED_BYTES // page.size, 1), len(offsets))
    stage = HostBuffer(mmap.mmap(-1, step * page.size, mmap.MAP_PRIVATE))
    sizes = plane_spans(list(map(strided_bytes, planes)), page)
    for first in range(0, len(offsets), step):
        some, ids = offsets[first : first + step], blocks[first : first + step]
        staged = range(0, len(some) * page.size, page.size)
        near, far = plane_extents(staged, some, page, sizes)
        if to_pool:
            copy_pages(stage, planes, staged, ids, to_pool=True, page=page)
        with stage.readable(near) as views:
            relay.move(far, views, to_pool)
        if not to_pool:
            copy_pages(stage, planes, staged, ids, to_pool=False, page=page)


def _copy_staged(
    memory: Reachable,
    gpu: int | None,
    planes: Sequence[torch.Tensor],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    """For tensors on another device than the shard's, or with a strided last axis."""
    # As integers, since torch cannot index every fp8 type.
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    planes = [plane.view(integers[plane.element_size()]) for plane in planes]
    step = max(_STAGED_BYTES // sum(plane[0].nbytes for plane in planes), 1)
    for start in range(0, len(offsets), step):
        some, ids = offsets[start : start + step], list(blocks[start : start + step])
        staged = [torch_cuda.empty((len(ids), *p.shape[1:]), p.dtype, gpu) for p in planes]
        if to_pool:
            for stage, plane in zip(staged, planes, strict=True):
                stage.copy_(plane[ids])
        copy_pages(memory, staged, some, range(len(ids)), to_pool=to_pool, page=page, gpu=gpu)
        if not to_pool:
            for stage, plane in zip(staged, planes, strict=True):
                with torch.inference_mode(plane.is_inference()):
                    plane[ids] = stage.to(plane.device)
    for ordinal in set(map(torch_cuda.ordinal_of, planes)):
        torch_cuda.synchronize(ordinal)
