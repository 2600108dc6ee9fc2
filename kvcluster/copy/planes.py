"""An engine's tensors as the compiled copies read them, on a GPU and on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster.memory.extents import Extent, PageShape, joint_runs

_PLANE_FIELDS = 10


class StridedBytes(NamedTuple):
    """An engine tensor as `(blocks, tokens, heads, bytes)`, its last axis contiguous."""

    address: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int]

    @property
    def block_bytes(self) -> int:
        return self.shape[1] * self.shape[2] * self.shape[3]


def plane_table(planes: Sequence[StridedBytes], page: PageShape) -> NDArray[np.int64]:
    """A `Plane` of kernels.cu for each, with its pieces as long as its strides allow."""
    rows = []
    for number, (address, shape, strides) in enumerate(planes):
        _, tokens, heads, piece = shape
        block_stride, token_stride, head_stride = strides
        page_token, page_head = page.strides[number] if page.strides else (heads * piece, piece)
        if heads == 1 or head_stride == page_head == piece:
            piece, heads, head_stride, page_head = piece * heads, 1, 0, 0
            if tokens == 1 or token_stride == page_token == piece:
                piece, tokens, token_stride, page_token = piece * tokens, 1, 0, 0
        in_engine = address, block_stride, token_stride, head_stride
        rows.append((*in_engine, tokens, heads, piece, page.starts[number], page_token, page_head))
    return np.array(rows, np.int64).reshape(-1, _PLANE_FIELDS)


def plane_spans(planes: Sequence[StridedBytes], page: PageShape) -> list[int]:
    """Returns how many of a page's bytes lie from each plane's first to its last."""
    if not page.strides:
        return [plane.block_bytes for plane in planes]
    return [
        (plane.shape[1] - 1) * token_stride + (plane.shape[2] - 1) * head_stride + plane.shape[3]
        for plane, (token_stride, head_stride) in zip(planes, page.strides, strict=True)
    ]


def page_table(offsets: Sequence[int], blocks: Sequence[int]) -> NDArray[np.int64]:
    """For each page, its offset in the pool and its block in the engine."""
    return np.column_stack((np.array(offsets, np.int64), np.array(blocks, np.int64)))


def plane_extents(
    ours: Sequence[int], theirs: Sequence[int], page: PageShape, plane_bytes: Sequence[int]
) -> tuple[list[Extent], list[Extent]]:
    """Returns, for pages at two lists of offsets, matching extents that cover these planes."""
    if page.strides and 2 * sum(plane_bytes) > page.size:  # such pages are only ever read
        return joint_runs(ours, theirs, page.size)
    spans: list[Extent] = []
    for start, size in zip(page.starts, plane_bytes, strict=True):
        if spans and sum(spans[-1]) == start:
            spans[-1] = Extent(spans[-1].offset, spans[-1].size + size)
        else:
            spans.append(Extent(start, size))
    if spans == [Extent(0, page.size)]:
        return joint_runs(ours, theirs, page.size)
    near, far = ([Extent(at + a, n) for at in each for a, n in spans] for each in (ours, theirs))
    return near, far
