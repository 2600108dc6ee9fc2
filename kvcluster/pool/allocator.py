"""Hands out a pool's pages. It touches no bytes."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, NewType

from kvcluster.errors import PoolError
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.occupancy import Grid
from kvcluster.pool.placement import Placement, Relocation

Handle = NewType("Handle", int)
"""Names one allocation, wherever it moves. It is a generation: none is handed out twice."""


class PageMove(NamedTuple):
    source: int
    destination: int
    size: int


Mover = Callable[[Sequence[PageMove]], None]
"""Copies pages within the buffer, and returns when the device has finished.

Within one call, no destination overlaps a source or another destination.
"""


class Allocator:
    """Bands are numbered as in `geometry.bands`. Only `allocate` moves pages."""

    def __init__(self, geometry: PoolGeometry, move: Mover = lambda moves: None) -> None:
        self.geometry = geometry
        self.used_bytes = 0
        self.moved_bytes = 0
        self._move = move
        self._grids = [Grid(band, geometry.chain.index(n)) for n, band in enumerate(geometry.bands)]
        for grid in self._grids:
            grid.others = [other for other in self._grids if other is not grid]
        self._chain = [self._grids[n] for n in geometry.chain]
        self._placement = Placement(self._chain, geometry.floor_bytes, geometry.total_bytes)
        # A place is a page and its band in one integer, which takes less memory than a pair.
        self._places: dict[Handle, int] = {}
        self._handles = {grid: array("q", [0]) * grid.stop for grid in self._grids}  # by page
        self._last_unpinned = {grid: grid.start for grid in self._grids}
        self._generation = 0

    def allocate(self, band: int) -> Handle | None:
        """A pinned page of the band, or None when there is no room. Unpinned pages may move."""
        grid = self._grid(band)
        free_bytes = self.geometry.total_bytes - self.geometry.floor_bytes - self.used_bytes
        if free_bytes < grid.page_bytes:
            return None
        if (page := self._placement.hole(grid)) is None:
            if (room := self._placement.make_room(grid, free_bytes)) is None:
                return None
            page, relocations = room
            self._relocate(relocations, grid, page)
        grid.take(page)
        grid.pinned[page] = 1
        self.used_bytes += grid.page_bytes
        self._generation += 1
        handle = Handle(self._generation)
        self._record(handle, grid, page)
        return handle

    def free(self, handle: Handle) -> None:
        grid, page = self._find(handle)
        del self._places[handle]
        grid.release(page)
        self.used_bytes -= grid.page_bytes

    def pin(self, handle: Handle) -> None:
        """A pinned page never moves, so its offset holds. It may be freed."""
        grid, page = self._find(handle)
        grid.pinned[page] = 1

    def unpin(self, handle: Handle) -> None:
        grid, page = self._find(handle)
        grid.pinned[page] = 0
        self._placement.forget_failures()

    def could_make_room(self, band: int) -> bool:
        """Whether `allocate` would succeed once every unpinned page had been freed."""
        grid = self._grid(band)
        resume = self._last_unpinned[grid]
        for page, stop in ((resume, grid.stop), (grid.start, resume)):
            while (page := grid.pinned.find(0, page, stop)) >= 0:
                if (span := grid.pinned_span(page)) is None:
                    self._last_unpinned[grid] = page
                    return True
                page = span[1]
        return False

    def offset(self, handle: Handle) -> int:
        """The page's first byte in the buffer, which is a multiple of its size."""
        grid, page = self._find(handle)
        return page * grid.page_bytes

    def check_invariants(self) -> None:
        pages = sorted((self.offset(each), self._find(each)[0].page_bytes) for each in self._places)
        starts = [*(offset for offset, _ in pages), self.geometry.total_bytes]
        stops = [self.geometry.floor_bytes, *(offset + size for offset, size in pages)]
        borders = self._placement.borders
        rules = {
            "pages are disjoint and in bounds": all(map(int.__le__, stops, starts)),
            "used bytes are counted": self.used_bytes == sum(size for _, size in pages),
            "handles match pages": all(self._handle_at(*self._find(h)) == h for h in self._places),
            "no page has leaked": len(pages) == sum(g.unused.bits.count(0) for g in self._grids),
            "live pages are taken": not any(
                grid.unused.bits[page] for grid, page in map(self._find, self._places)
            ),
            "bands keep the chain's order": borders == sorted(borders),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise PoolError(f"the allocator's invariants are broken: {', '.join(broken)}")
        for grid in self._grids:
            grid.check_invariants()

    def _relocate(self, relocations: list[Relocation], grid: Grid, page: int) -> None:
        """Clears `page`. If a copy raises, each handle still names its own bytes."""
        done: set[Relocation] = set()
        try:
            for depth in sorted({each.depth for each in relocations}, reverse=True):
                stage = [each for each in relocations if each.depth == depth]
                self._copy(stage)
                done.update(stage)
        finally:
            grid.release(page)
            for each in relocations:
                each.grid.release(each.source if each in done else each.destination)
            for each in relocations:
                each.grid.take(each.destination if each in done else each.source)

    def _copy(self, stage: list[Relocation]) -> None:
        sized = ((each, each.grid.page_bytes) for each in stage)
        self._move([PageMove(r.source * size, r.destination * size, size) for r, size in sized])
        for grid, source, destination, _ in stage:
            self._record(self._handle_at(grid, source), grid, destination)
            self.moved_bytes += grid.page_bytes

    def _record(self, handle: Handle, grid: Grid, page: int) -> None:
        self._places[handle] = page * len(self._chain) + grid.position
        self._handles[grid][page] = handle

    def _handle_at(self, grid: Grid, page: int) -> Handle:
        return Handle(self._handles[grid][page])

    def _find(self, handle: Handle) -> tuple[Grid, int]:
        try:
            page, position = divmod(self._places[handle], len(self._chain))
        except KeyError:
            raise PoolError(f"handle {handle} is stale: its page was already freed") from None
        return self._chain[position], page

    def _grid(self, band: int) -> Grid:
        if not 0 <= band < len(self._grids):
            raise PoolError(f"the pool has no band {band}")
        return self._grids[band]
