"""The hit rule: how much of a chain an engine can resume from.

A slice's `tail` is how many blocks before a boundary it needs: None for full attention and MLA,
enough to cover the window for a sliding one, and 1 for recurrent state. Chunked attention needs
those since its chunk began.

    block    0 1 2 3 4 5
    full     # # # # # .
    window   . # # . # #     tail 2: resumes at 3 or 6
    state    . . # . # .     tail 1: resumes at 3 or 5      so the hit is 3 blocks
"""

from collections.abc import Sequence

from kvcluster.pool.parts import Chunked, Tail

Rows = Sequence[Sequence[bool]]
"""For each slice, whether each block's page is present."""


def needed(tail: Tail, boundary: int) -> range:
    """The blocks that a slice needs for a hit of `boundary` blocks."""
    if isinstance(tail, Chunked):
        return range(boundary - boundary % tail.blocks, boundary)
    return range(0 if tail is None else max(boundary - tail, 0), boundary)


def shared_prefix(rows: Rows, tails: Sequence[Tail], limit: int) -> int:
    """How far the slices that keep every block reach. No hit is longer."""
    for row, tail in zip(rows, tails, strict=True):
        if tail is None and False in row[:limit]:
            limit = row.index(False)
    return limit


def longest_hit(rows: Rows, tails: Sequence[Tail], limit: int) -> int:
    """The largest boundary up to `limit` at which every slice has all that it needs."""
    boundary, lowered = shared_prefix(rows, tails, limit), True
    while lowered:  # a boundary that suits one slice may not suit another already checked
        lowered = False
        for row, tail in zip(rows, tails, strict=True):
            block, first = boundary - 1, needed(tail, boundary).start
            while tail and block >= first:
                if not row[block]:
                    boundary, lowered, first = block, True, needed(tail, block).start
                block -= 1
    return boundary
