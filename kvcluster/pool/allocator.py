"""Hands out a pool's pages. It touches no bytes."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple, NewType

from kvcluster.errors import PoolError
from kvcluster.pool.geometry import PoolGeometry

Handle = NewType("Handle", int)
"""Names one allocation. It is a generation: no number is ever handed out twice."""


class PageMove(NamedTuple):
    source: int
    destination: int
    size: int


Mover = Callable[[Sequence[PageMove]], None]
"""Copies pages within the buffer, and returns when the device has finished."""


class Allocator:
    """Fills the lowest hole first, so that pages saved together tend to travel as one range."""

    def __init__(self, geometry: PoolGeometry, move: Mover = lambda moves: None) -> None:
        self.geometry = geometry
        (band,) = geometry.bands
        self._page_bytes = band.page_bytes
        self._usable = band.pages
        self._frontier = self._usable.start
        self._holes: list[int] = []
        self._pages: dict[Handle, int] = {}
        self._generation = 0

    @property
    def used_bytes(self) -> int:
        return len(self._pages) * self._page_bytes

    def allocate(self, band: int) -> Handle | None:
        """A pinned page of the band with that number, or None when there is no room."""
        if band != 0:
            raise PoolError(f"the pool has no band {band}")
        if self._holes:
            page = heapq.heappop(self._holes)
        elif self._frontier < self._usable.stop:
            page = self._frontier
            self._frontier += 1
        else:
            return None
        self._generation += 1
        handle = Handle(self._generation)
        self._pages[handle] = page
        return handle

    def free(self, handle: Handle) -> None:
        heapq.heappush(self._holes, self._page(handle))
        del self._pages[handle]

    def pin(self, handle: Handle) -> None:
        """A pinned page never moves, so its offset holds. It may be freed."""
        self._page(handle)

    def unpin(self, handle: Handle) -> None:
        self._page(handle)

    def could_make_room(self, band: int) -> bool:
        """False if pinned pages leave the band no room, however many others are freed."""
        return True

    def offset(self, handle: Handle) -> int:
        """The page's first byte in the buffer."""
        return self._page(handle) * self._page_bytes

    def check_invariants(self) -> None:
        accounted = sorted([*self._pages.values(), *self._holes])
        if accounted != list(range(self._usable.start, self._frontier)):
            raise PoolError("pages overlap or have leaked")

    def _page(self, handle: Handle) -> int:
        try:
            return self._pages[handle]
        except KeyError:
            raise PoolError(f"handle {handle} is stale: its page was already freed") from None
