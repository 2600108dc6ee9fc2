"""The arguments of the kernels in kernels.cu, and their compiled forms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster.transfer.checksum import key_seed
from kvcluster.transfer.device_memory import import_cupy
from kvcluster.transfer.extents import Extent, PageShape

SOURCE = files("kvcluster.transfer").joinpath("kernels.cu").read_text()
THREADS = 256
_PLANE_FIELDS = 8
_CHECKSUM_BYTES_PER_BLOCK = 256 << 10


@dataclass(frozen=True)
class StridedBytes:
    """An engine tensor as `(blocks, tokens, heads, bytes)`, its last axis contiguous."""

    address: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int]

    @property
    def block_bytes(self) -> int:
        return self.shape[1] * self.shape[2] * self.shape[3]


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int]
    table: NDArray[Any]
    """All that the kernel reads besides the pages, so that one upload serves."""
    pages_at: int = 0
    """The byte in `table` at which the per-page part starts."""


def copy_launch(
    planes: Sequence[StridedBytes],
    offsets: Sequence[int],
    blocks: Sequence[int],
    starts: Sequence[int] | None = None,
) -> Launch:
    """One launch for all planes and pages, with the widest word that every address allows."""
    rows = []
    starts = starts or PageShape.packed(plane.block_bytes for plane in planes).starts
    for plane, page_offset in zip(planes, starts, strict=True):
        _, tokens, heads, piece = plane.shape
        block_stride, token_stride, head_stride = plane.strides
        if heads == 1 or head_stride == piece:
            piece, heads, head_stride = piece * heads, 1, 0
            if tokens == 1 or token_stride == piece:
                piece, tokens, token_stride = piece * tokens, 1, 0
        rows.append(
            (
                plane.address,
                block_stride,
                token_stride,
                head_stride,
                tokens,
                heads,
                piece,
                page_offset,
            )
        )
    plane_table = np.array(rows, np.int64).reshape(-1, _PLANE_FIELDS)
    page_table = np.column_stack((offsets, blocks)).astype(np.int64)
    in_bytes = np.append(plane_table[:, (0, 1, 2, 3, 6, 7)], page_table[:, 0])
    bits = int(np.bitwise_or.reduce(in_bytes))
    word = next(size for size in (16, 4, 1) if bits % size == 0)
    table = np.append(plane_table, page_table)
    return Launch(f"copy_pages_{word}", (len(offsets), len(planes)), table, plane_table.nbytes)


def checksum_launch(keys: Sequence[bytes], pages: Sequence[Extent]) -> Launch:
    rows = [(*page, key_seed(key)) for key, page in zip(keys, pages, strict=True)]
    blocks_per_page = min(max(page.size for page in pages) // _CHECKSUM_BYTES_PER_BLOCK + 1, 64)
    return Launch("checksum_pages", (len(pages), blocks_per_page), np.array(rows, np.uint64))


@cache
def compiled(name: str) -> Any:
    """cupy compiles it for the current device at its first launch."""
    return import_cupy().RawKernel(SOURCE, name)
