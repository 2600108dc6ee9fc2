"""`host_copy.copy_pages` for an installation that had no C compiler."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from kvcluster.memory.extents import PageShape

Bytes = NDArray[np.uint8]

_MIN_RUN_BYTES = 8 << 10  # below this, a numpy call for each run costs more than a second copy
_GATHER_BYTES = 256 << 10  # stays in a core's cache between the gather and the scatter


def copy_pages(
    pool: Bytes, planes: Sequence[Bytes], pages: NDArray[np.int64], to_pool: bool, page: PageShape
) -> None:
    """`pages` is a `page_table`."""
    sizes = [plane[0].size for plane in planes]
    page_bytes = page.size
    pool = pool[pages[0, 0] % page_bytes :]  # a window's pages start at its slots, not at 0
    strides = page.strides or [(plane[0, 0].size, plane.shape[3]) for plane in planes]
    stored = [
        as_strided(
            pool[start:], (len(pool) // page_bytes, *plane.shape[1:]), (page_bytes, *steps, 1)
        )
        for plane, start, steps in zip(planes, page.starts, strides, strict=True)
    ]
    slots, ids = pages[:, 0] // page_bytes, pages[:, 1]
    sources, destinations = (planes, stored) if to_pool else (stored, planes)
    rows, to_rows = (ids, slots) if to_pool else (slots, ids)
    pairs, order = list(zip(sources, destinations, strict=True)), np.argsort(rows)
    _move(pairs, rows[order], to_rows[order], max(sizes))


def _move(
    pairs: list[tuple[Bytes, Bytes]],
    rows: NDArray[np.int64],
    to_rows: NDArray[np.int64],
    row_bytes: int,
) -> None:
    """For each (source, destination), `destination[to_rows] = source[rows]`. `rows` ascend."""
    gaps, max_runs = np.diff(rows) != 1, len(rows) * row_bytes // _MIN_RUN_BYTES
    if runs := _runs(gaps | (np.diff(to_rows) != 1), max_runs):
        for start, length in runs:
            row, to_row = int(rows[start]), int(to_rows[start])
            run, to_run = slice(row, row + length), slice(to_row, to_row + length)
            for source, destination in pairs:
                destination[to_run] = source[run]
        return
    # numpy scatters a slice in one copy, but gathers through a temporary.
    if runs := _runs(gaps, max_runs // 4):
        for start, length in runs:
            run, to_some = slice(rows[start], rows[start] + length), to_rows[start : start + length]
            for source, destination in pairs:
                destination[to_some] = source[run]
        return
    step = max(_GATHER_BYTES // row_bytes, 1)
    for start in range(0, len(rows), step):
        some, to_some = rows[start : start + step], to_rows[start : start + step]
        for source, destination in pairs:
            destination[to_some] = source[some]


def _runs(breaks: NDArray[np.bool_], limit: int) -> list[tuple[int, int]]:
    """Each run's start and length, or none if there are over `limit`. Break i follows row i."""
    starts = np.append(0, np.flatnonzero(breaks) + 1)
    if len(starts) > limit:
        return []
    lengths = np.diff(starts, append=len(breaks) + 1)
    return list(zip(starts.tolist(), lengths.tolist(), strict=True))
