"""Byte ranges of a pool, and how neighbouring ones join."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import NamedTuple


class Extent(NamedTuple):
    offset: int
    size: int


class PageShape(NamedTuple):
    size: int
    starts: Sequence[int]
    """Where each of the planes to copy begins in a page."""

    @classmethod
    def packed(cls, plane_bytes: Iterable[int]) -> "PageShape":
        *starts, size = accumulate(plane_bytes, initial=0)
        return cls(size, starts)


def extents_of(offsets: Iterable[int], sizes: Iterable[int]) -> list[Extent]:
    """At a third of the cost of calling `Extent` for each."""
    return list(map(tuple.__new__, repeat(Extent), zip(offsets, sizes, strict=True)))


def joined(pages: Iterable[Extent]) -> list[Extent]:
    """The same bytes in the same order, with neighbours as one."""
    pieces, start, end = [], 0, 0
    for offset, size in pages:
        if offset != end:
            pieces.append(Extent(start, end - start))
            start = offset
        end = offset + size
    return [piece for piece in (*pieces, Extent(start, end - start)) if piece.size]


def cut(pieces: Iterable[Extent], span: range, max_bytes: int) -> Iterator[Extent]:
    """That span of the pieces' bytes, taken end to end, in extents of at most `max_bytes`."""
    position = 0
    for offset, size in pieces:
        stop = min(span.stop - position, size)
        for at in range(max(span.start - position, 0), stop, max_bytes):
            yield Extent(offset + at, min(max_bytes, stop - at))
        position += size


def joint_runs(source: Sequence[Extent], destination: Sequence[Extent]) -> list[int]:
    """The lengths, in pages, of the runs that are contiguous at both ends of a move."""
    runs: list[int] = []
    ends = None
    for origin, target in zip(source, destination, strict=True):
        if ends == (origin.offset, target.offset):
            runs[-1] += 1
        else:
            runs.append(1)
        ends = (origin.offset + origin.size, target.offset + target.size)
    return runs


def coalesce(pages: Sequence[Extent], runs: Sequence[int]) -> list[Extent]:
    """One extent for each of `joint_runs`' runs."""
    pieces, start = [], 0
    for length in runs:
        first, last = pages[start], pages[start + length - 1]
        pieces.append(Extent(first.offset, last.offset + last.size - first.offset))
        start += length
    return pieces


def joint_pieces(
    source: Sequence[Extent], destination: Sequence[Extent]
) -> Iterator[tuple[Extent, Extent]]:
    runs = joint_runs(source, destination)
    return zip(coalesce(source, runs), coalesce(destination, runs), strict=True)


def batches(pages: Sequence[Extent], max_bytes: int, max_pages: int) -> Iterator[slice]:
    """Consecutive slices of `pages` within both limits, of at least one page each."""
    start = size = 0
    for position, page in enumerate(pages):
        if position > start and (size + page.size > max_bytes or position - start == max_pages):
            yield slice(start, position)
            start, size = position, 0
        size += page.size
    if pages:
        yield slice(start, len(pages))
