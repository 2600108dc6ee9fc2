"""Byte ranges of a medium, and how neighbouring pages join into one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np


class Extent(NamedTuple):
    offset: int
    size: int


class PageShape(NamedTuple):
    size: int
    starts: Sequence[int]
    """Where each of the planes to copy begins in a page."""
    strides: Sequence[tuple[int, int]] = ()
    """For each, the page's bytes from one token to the next, and from one head to the next. With
    none, each plane is contiguous there."""

    @classmethod
    def packed(cls, plane_bytes: Iterable[int]) -> "PageShape":
        *starts, size = accumulate(plane_bytes, initial=0)
        return cls(size, starts)


def run_starts(page_bytes: int, *offsets: Sequence[int]) -> list[int]:
    """Returns the positions at which a run of neighbouring pages begins, in any of the lists."""
    breaks = (np.diff(np.array(offsets, np.int64)) != page_bytes).any(axis=0)
    return [0, *(np.flatnonzero(breaks) + 1).tolist()] if offsets[0] else []


def runs_at(offsets: Sequence[int], page_bytes: int, starts: Sequence[int]) -> list[Extent]:
    """Returns one extent for each run. `starts` must include every break in `offsets`."""
    stops = [*starts[1:], len(offsets)]
    return [Extent(offsets[a], (b - a) * page_bytes) for a, b in zip(starts, stops, strict=False)]


def joined(offsets: Sequence[int], page_bytes: int) -> list[Extent]:
    return runs_at(offsets, page_bytes, run_starts(page_bytes, offsets))


def joint_runs(
    source: Sequence[int], destination: Sequence[int], page_bytes: int
) -> tuple[list[Extent], list[Extent]]:
    """Returns both ends of a copy as equally long extents, each as long as both ends allow."""
    starts = run_starts(page_bytes, source, destination)
    return runs_at(source, page_bytes, starts), runs_at(destination, page_bytes, starts)


def batches(extents: Iterable[Extent], max_bytes: int, max_count: int) -> Iterator[list[Extent]]:
    """Yields the same bytes in the same order, cut into lists within both limits."""
    batch, room = [], max_bytes
    for offset, size in extents:
        while size:
            taken = min(size, room)
            batch.append(Extent(offset, taken))
            offset, size, room = offset + taken, size - taken, room - taken
            if not room or len(batch) == max_count:
                yield batch
                batch, room = [], max_bytes
    if batch:
        yield batch
