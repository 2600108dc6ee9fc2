"""An engine's tensors as the compiled copies read them, on a GPU and on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster.memory.extents import Extent, PageShape, joint_runs

_PLANE_FIELDS = 8


class StridedBytes(NamedTuple):
    """An engine tensor as `(blocks, tokens, heads, bytes)`, its last axis contiguous."""

    address: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int]

    @property
    def block_bytes(self) -> int:
        return self.shape[1] * self.shape[2] * self.shape[3]


def plane_table(planes: Sequence[StridedBytes], starts: Sequence[int]) -> NDArray[np.int64]:
    """A `Plane` of kernels.cu for each, with its pieces as long as its strides allow."""
    rows = []
    for (address, shape, strides), start in zip(planes, starts, strict=True):
        _, tokens, heads, piece = shape
        block_stride, token_stride, head_stride = strides
        if heads == 1 or head_stride == piece:
            piece, heads, head_stride = piece * heads, 1, 0
            if tokens == 1 or token_stride == piece:
                piece, tokens, token_stride = piece * tokens, 1, 0
        rows.append((address, block_stride, token_stride, head_stride, tokens, heads, piece, start))
    return np.array(rows, np.int64).reshape(-1, _PLANE_FIELDS)


def page_table(offsets: Sequence[int], blocks: Sequence[int]) -> NDArray[np.int64]:
    """For each page, its offset in the pool and its block in the engine."""
    return np.column_stack((np.array(offsets, np.int64), np.array(blocks, np.int64)))


def plane_extents(
    ours: Sequence[int], theirs: Sequence[int], page: PageShape, plane_bytes: Sequence[int]
) -> tuple[list[Extent], list[Extent]]:
    """Returns, for pages at two lists of offsets, matching extents that cover only these planes."""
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
