"""Copies between a host pool's pages and an engine's host tensors."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_MIN_RUN_BYTES = 8 << 10  # below this, a numpy call for each run costs more than a second copy
_GATHER_BYTES = 256 << 10  # stays in a core's cache between the gather and the scatter


def copy_pages(
    pool: Bytes,
    planes: Sequence[Bytes],
    offsets: Sequence[int],
    blocks: Sequence[int],
    to_pool: bool,
) -> None:
    """`planes` are `(blocks, tokens, heads, bytes)`. Block `blocks[i]` goes with `offsets[i]`."""
    sizes = [plane[0].size for plane in planes]
    page_bytes = sum(sizes)
    table = pool[: len(pool) // page_bytes * page_bytes].reshape(-1, page_bytes)
    starts = np.cumsum([0, *sizes])
    stored = [
        table[:, start : start + size].reshape(-1, *plane.shape[1:])
        for plane, start, size in zip(planes, starts, sizes, strict=False)
    ]
    pages, ids = np.asarray(offsets) // page_bytes, np.asarray(blocks)
    if to_pool:
        _move(list(zip(planes, stored, strict=True)), ids, pages, max(sizes))
    else:
        _move(list(zip(stored, planes, strict=True)), pages, ids, max(sizes))


def _move(
    pairs: list[tuple[Bytes, Bytes]],
    rows: NDArray[np.int64],
    to_rows: NDArray[np.int64],
    row_bytes: int,
) -> None:
    """For each (source, destination), `destination[to_rows] = source[rows]`."""
    breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(to_rows) != 1)) + 1
    if len(rows) * row_bytes >= _MIN_RUN_BYTES * (len(breaks) + 1):
        firsts = np.append(0, breaks)
        lengths = np.diff(firsts, append=len(rows))
        for row, to_row, length in zip(
            rows[firsts].tolist(), to_rows[firsts].tolist(), lengths.tolist(), strict=True
        ):
            run, to_run = slice(row, row + length), slice(to_row, to_row + length)
            for source, destination in pairs:
                destination[to_run] = source[run]
        return
    step = max(_GATHER_BYTES // row_bytes, 1)
    for start in range(0, len(rows), step):
        some, to_some = rows[start : start + step], to_rows[start : start + step]
        for source, destination in pairs:
            destination[to_some] = source[some]
