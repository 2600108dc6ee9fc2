"""The arguments of the kernels in kernels.cu, and their compiled forms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvcluster.copy.planes import StridedBytes, page_table, plane_table
from kvcluster.memory.cuda import import_cupy
from kvcluster.memory.extents import PageShape

SOURCE = files("kvcluster.copy").joinpath("kernels.cu").read_text()
THREADS = 256
_CHECKSUM_BYTES_PER_BLOCK = 256 << 10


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
    page: PageShape | None = None,
) -> Launch:
    """One launch for all planes and pages, with the widest word that every address allows."""
    page = page or PageShape.packed(plane.block_bytes for plane in planes)
    rows, pages = plane_table(planes, page), page_table(offsets, blocks)
    in_bytes = np.append(rows[:, (0, 1, 2, 3, 6, 7, 8, 9)], pages[:, 0])
    bits = int(np.bitwise_or.reduce(in_bytes))
    word = next(size for size in (16, 4, 1) if bits % size == 0)
    grid = (len(offsets), len(planes))
    return Launch(f"copy_pages_{word}", grid, np.append(rows, pages), rows.nbytes)


def key_seed(key: bytes) -> int:
    """It seeds a page's checksum, so that the right bytes under the wrong key fail too."""
    return xxh3_64_intdigest(key)


def checksum_launch(keys: Sequence[bytes], offsets: Sequence[int], page_bytes: int) -> Launch:
    rows = [(at, page_bytes, key_seed(key)) for key, at in zip(keys, offsets, strict=True)]
    blocks_per_page = min(page_bytes // _CHECKSUM_BYTES_PER_BLOCK + 1, 64)
    return Launch("checksum_pages", (len(rows), blocks_per_page), np.array(rows, np.uint64))


@cache
def compiled(name: str) -> Any:
    """cupy compiles it for the current device at its first launch."""
    return import_cupy().RawKernel(SOURCE, name)
