"""Copies between host memory's pages and an engine's host tensors, or other pages."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster.copy import numpy_copy
from kvcluster.copy.numpy_copy import Bytes
from kvcluster.copy.planes import StridedBytes, page_table, plane_spans, plane_table
from kvcluster.errors import PoolError
from kvcluster.memory.extents import PageShape, joint_runs

_STREAMED_BYTES = 2 << 20  # a smaller copy is better left in the cache, for its reader
_THREAD_BYTES = 1 << 20  # a range that lands in new tensors is mostly page faults, which scale
_MAX_THREADS = 4


def _import_compiled() -> Callable[..., None] | None:
    try:
        module: Any = import_module("kvcluster.copy._streaming")
    except ImportError:  # it was installed without a C compiler
        return None
    copy: Callable[..., None] = module.copy_pages
    return copy


_compiled = _import_compiled()


def is_compiled() -> bool:
    return _compiled is not None


def num_threads_for(num_bytes: int) -> int:
    return max(min(num_bytes // _THREAD_BYTES, len(os.sched_getaffinity(0)), _MAX_THREADS), 1)


def copy_pages(
    pool: Bytes,
    planes: Sequence[Bytes],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    """`planes` are `(blocks, tokens, heads, bytes)`. Block `blocks[i]` goes with `offsets[i]`."""
    strided = [_strided(plane) for plane in planes]
    if _compiled:
        copy_strided(pool, strided, offsets, blocks, to_pool, page)
    else:
        pages = page_table(offsets, blocks)
        _require_within(len(pool), strided, page, pages)
        numpy_copy.copy_pages(pool, planes, pages, to_pool, page)


def copy_strided(
    pool: Bytes,
    planes: Sequence[StridedBytes],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
    page: PageShape,
) -> None:
    """As `copy_pages`, if `is_compiled`. It needs no array for each plane, which a stream would
    otherwise make again for every range."""
    assert _compiled is not None
    pages = page_table(offsets, blocks)
    _require_within(len(pool), planes, page, pages)
    _run(_compiled, pool, planes, page, pages, to_pool)


def copy_slots(
    to: Bytes, destination: Sequence[int], origin: Bytes, source: Sequence[int], page_bytes: int
) -> None:
    """Copies pages between two buffers, or within one. No destination may overlap a source."""
    # To the copy, the source is a tensor that has a block at every byte.
    shape = len(origin) - page_bytes + 1, 1, 1, page_bytes
    plane, pages = (
        StridedBytes(origin.ctypes.data, shape, (1, 0, 0)),
        page_table(destination, source),
    )
    _require_within(len(to), [plane], page := PageShape(page_bytes, [0]), pages)
    if _compiled:
        _run(_compiled, to, [plane], page, pages, to_pool=True)
        return
    runs = joint_runs(source, destination, page_bytes)
    for (start, size), (target, _) in zip(*runs, strict=True):
        to[target : target + size] = origin[start : start + size]


def _strided(plane: Bytes) -> StridedBytes:
    blocks, tokens, heads, width = plane.shape
    block_stride, token_stride, head_stride, _ = plane.strides
    return StridedBytes(
        plane.ctypes.data, (blocks, tokens, heads, width), (block_stride, token_stride, head_stride)
    )


def _require_within(
    pool_bytes: int, planes: Sequence[StridedBytes], page: PageShape, pages: NDArray[np.int64]
) -> None:
    offsets, blocks = pages.T
    end = max(map(sum, zip(page.starts, plane_spans(planes, page), strict=True)))
    if end > page.size:
        raise PoolError(f"a tensor's block does not fit in a page of {page.size} bytes")
    if offsets.min() < 0 or int(offsets.max()) + end > pool_bytes:
        raise PoolError(f"a page lies outside the pool's {pool_bytes} bytes")
    if blocks.min() < 0 or blocks.max() >= min(plane.shape[0] for plane in planes):
        raise PoolError("a block lies outside its tensor")


def _run(
    copy: Callable[..., None],
    pool: Bytes,
    planes: Sequence[StridedBytes],
    page: PageShape,
    pages: NDArray[np.int64],
    to_pool: bool,
) -> None:
    num_bytes = len(pages) * sum(plane.block_bytes for plane in planes)
    streams = num_bytes >= _STREAMED_BYTES
    copy(pool, plane_table(planes, page), pages, to_pool, streams, num_threads_for(num_bytes))
