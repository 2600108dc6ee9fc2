"""Hands out a pool's pages. It touches no bytes."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple, NewType, cast

from kvcluster.errors import PoolError
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.occupancy import Grid
from kvcluster.pool.placement import Placer, Relocation

Handle = NewType("Handle", int)
"""Names one allocation, wherever it moves. It is a generation and the page's first place, so none
is handed out twice, and pages that were allocated side by side have consecutive handles."""
_NONE = Handle(0)


class PageMove(NamedTuple):
    source: int
    destination: int
    size: int


MovePages = Callable[[Sequence[PageMove]], None]
"""Copies pages within the buffer, and returns when the device has finished.

Within one call, no destination overlaps a source or another destination.
"""


class Allocator:
    """Bands are numbered as in `geometry.bands`. Only `allocate` moves pages."""

    def __init__(self, geometry: PoolGeometry, move: MovePages = lambda moves: None) -> None:
        self.geometry = geometry
        self.used_bytes = 0
        self.moved_bytes = 0
        self._move = move
        self._grids = [Grid(band, geometry.chain.index(n)) for n, band in enumerate(geometry.bands)]
        for grid in self._grids:
            grid.others = [other for other in self._grids if other is not grid]
        self._chain = [self._grids[n] for n in geometry.chain]
        self._placer = Placer(self._chain, geometry.floor_bytes, geometry.total_bytes)
        self._band_places = max(grid.stop for grid in self._grids)
        self._num_places = self._band_places * len(self._chain)
        self._handles = {grid: [_NONE] * grid.stop for grid in self._grids}  # by page
        self._moved: dict[Handle, int] = {}  # to its page now
        self._last_movable = {grid: grid.start for grid in self._grids}
        self._generation = 0

    @property
    def free_bytes(self) -> int:
        return self.geometry.total_bytes - self.geometry.floor_bytes - self.used_bytes

    def allocate(self, band: int, count: int = 1) -> list[Handle]:
        """Up to `count` neighbouring pages of the band, immovable, or none when there is no room.

        Movable pages may move.
        """
        grid, free_bytes = self._grid(band), self.free_bytes
        if free_bytes < grid.page_bytes:
            return []
        if pages := self._placer.holes(grid, count):
            page, count = pages.start, len(pages)
        elif room := self._placer.make_room(grid, free_bytes):
            (page, relocations), count = room, 1
            self._relocate(relocations, grid, page)
        else:
            return []
        grid.take(page, count)
        grid.immovable[page : page + count] = b"\1" * count
        self.used_bytes += count * grid.page_bytes
        self._generation += 1
        first = self._generation * self._num_places + grid.position * self._band_places + page
        handles = cast(list[Handle], list(range(first, first + count)))
        self._handles[grid][page : page + count] = handles
        return handles

    def free(self, handles: Collection[Handle]) -> None:
        if len(set(handles)) < len(handles):
            raise PoolError("a handle would be freed twice")
        for grid, page, count in self._runs(sorted(handles)):
            self._handles[grid][page : page + count] = [_NONE] * count
            grid.release(page, count)
            self.used_bytes -= count * grid.page_bytes
        for handle in handles if self._moved else ():
            self._moved.pop(handle, None)

    def make_immovable(self, handles: Collection[Handle]) -> None:
        """An immovable page never moves, so its offset holds. It may be freed."""
        for grid, page, count in self._runs(sorted(handles)):
            grid.immovable[page : page + count] = b"\1" * count

    def make_movable(self, handles: Collection[Handle]) -> None:
        for grid, page, count in self._runs(sorted(handles)):
            grid.immovable[page : page + count] = bytes(count)
            self._placer.forget_failures()

    def could_make_room(self, band: int) -> bool:
        """Whether `allocate` would succeed once every movable page had been freed."""
        grid = self._grid(band)
        resume = self._last_movable[grid]
        for page, stop in ((resume, grid.stop), (grid.start, resume)):
            while (page := grid.immovable.find(0, page, stop)) >= 0:
                if (span := grid.immovable_span(page)) is None:
                    self._last_movable[grid] = page
                    return True
                page = span[1]
        return False

    def offsets(self, handles: list[Handle]) -> list[int]:
        """Each page's first byte in the buffer, which is a multiple of its size."""
        offsets: list[int] = []
        for grid, page, count in self._runs(handles):
            size = grid.page_bytes
            offsets += range(page * size, (page + count) * size, size)
        return offsets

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
            handles = self._handles[grid]
            handles[destination], handles[source] = handles[source], _NONE
            self._moved[handles[destination]] = destination
            self.moved_bytes += grid.page_bytes

    def _runs(self, handles: list[Handle]) -> list[tuple[Grid, int, int]]:
        """The band, first page and length of each run of neighbours, in the handles' order."""
        if not handles:
            return []
        runs = []
        breaks = [n for n, (one, then) in enumerate(pairwise(handles), 1) if one + 1 != then]
        for start, stop in pairwise((0, *breaks, len(handles))):
            grid, page = self._find(handles[start])
            if self._handles[grid][page : page + stop - start] == handles[start:stop]:
                runs.append((grid, page, stop - start))
            else:
                runs += [(*self._find(each), 1) for each in handles[start:stop]]
        return runs

    def _find(self, handle: Handle) -> tuple[Grid, int]:
        position, page = divmod(handle % self._num_places, self._band_places)
        grid, page = self._chain[position], self._moved.get(handle, page)
        if not (handle and page < grid.stop and self._handles[grid][page] == handle):
            raise PoolError(f"handle {handle} is stale: its page was already freed")
        return grid, page

    def _grid(self, band: int) -> Grid:
        if not 0 <= band < len(self._grids):
            raise PoolError(f"the pool has no band {band}")
        return self._grids[band]
