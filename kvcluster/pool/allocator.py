"""Hands out a pool's pages. It touches no bytes."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple, NewType, cast

from kvcluster.errors import PoolError
from kvcluster.pool.geometry import Footprint, PoolGeometry
from kvcluster.pool.occupancy import Grid
from kvcluster.pool.placement import Placer, Relocation

Handle = NewType("Handle", int)
"""Names one allocation, wherever it moves. It is a generation and the page's first place, so none
is handed out twice, and pages that were allocated side by side have consecutive handles."""
_NONE = Handle(0)
_MAX_BANDS = 1 << 10
_BAND_PLACES = 1 << 28
_IDLE_ALLOCATIONS = 100_000
"""An empty band stays for so many after its last use, since making it again takes long."""


class PageMove(NamedTuple):
    source: int
    destination: int
    size: int


MovePages = Callable[[Sequence[PageMove]], None]
"""Copies pages within the buffer, and returns when the device has finished.

Within one call, no destination overlaps a source or another destination.
"""


class Allocator:
    """Its first bands are numbered as in `geometry.bands`. Only `allocate` moves pages."""

    def __init__(self, geometry: PoolGeometry, move: MovePages = lambda moves: None) -> None:
        self.geometry = geometry
        self.used_bytes = 0
        self.moved_bytes = 0
        self._move = move
        self._grids: dict[int, Grid] = {}
        self._chain: list[Grid] = []
        self._bounds: dict[Grid, tuple[int, int]] = {}  # the floor and the total of its layout
        self._bands: dict[Footprint, dict[int, int]] = {}
        self._asked_at: dict[int, int] = {}  # by band, in generations
        self._placer = Placer()
        self._handles: dict[Grid, list[Handle]] = {}  # by page
        self._moved: dict[Handle, int] = {}  # to its page now
        self._last_movable: dict[Grid, int] = {}
        self._generation = 0
        self.floor_bytes, self.total_bytes = bounds = geometry.floor_bytes, geometry.total_bytes
        bands = geometry.bands
        if grids := [Grid(n, bands[n].page_bytes, bands[n].pages) for n in geometry.chain]:
            self._rearrange([], grids, bounds)

    @property
    def capacity_bytes(self) -> int:
        return self.total_bytes - self.floor_bytes

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.floor_bytes - self.used_bytes

    @property
    def first_page_bytes(self) -> int | None:
        return self._chain[0].page_bytes if self._chain else None

    def bands_for(self, footprint: Footprint) -> dict[int, int]:
        """Returns a layout's bands by page size, or none if the buffer has no place for them.

        A new layout's bands join the chain at its top, and empty, idle bands leave it.
        """
        if footprint not in self._bands:
            buffer_bytes = self.geometry.buffer_bytes
            wanted = {size: footprint.pages(size, buffer_bytes) for size in footprint.page_bytes}
            same = {
                grid.page_bytes: grid
                for grid in self._chain
                if wanted.get(grid.page_bytes) == range(grid.start, grid.stop)
            }
            kept = [grid for grid in self._chain if grid in same.values() or self._is_used(grid)]
            free_numbers = sorted(set(range(_MAX_BANDS)) - {grid.number for grid in kept})
            lacking = [size for size in wanted if size not in same]
            fits = all(pages and pages.stop <= _BAND_PLACES for pages in wanted.values())
            if not fits or len(lacking) > len(free_numbers):
                return {}
            new = [Grid(n, s, wanted[s]) for n, s in zip(free_numbers, lacking, strict=False)]
            if new:
                bounds = max(footprint.page_bytes), buffer_bytes - footprint.padding_bytes
                self._rearrange(kept, new, bounds)
            self._bands[footprint] = {
                each.page_bytes: each.number for each in (*same.values(), *new)
            }
        self._asked_at.update(dict.fromkeys(self._bands[footprint].values(), self._generation))
        return self._bands[footprint]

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
        first = (self._generation * _MAX_BANDS + band) * _BAND_PLACES + page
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

    def _is_used(self, grid: Grid) -> bool:
        idle = self._generation - self._asked_at.get(grid.number, 0)
        may_stay = self.used_bytes and len(self._chain) < _MAX_BANDS // 8
        return bool(may_stay and idle < _IDLE_ALLOCATIONS) or not grid.is_empty

    def _rearrange(self, kept: list[Grid], new: list[Grid], bounds: tuple[int, int]) -> None:
        """The new bands start with no width, unless the buffer is empty."""
        starts = [self._placer.borders[grid.position] for grid in kept]
        for grid in set(self._chain) - set(kept):
            grid.leave()
            del self._bounds[grid], self._handles[grid], self._last_movable[grid]
        self._chain, self._bands = list(kept), {}
        for grid in new:
            grid.join(self._chain)
            self._chain.append(grid)
            self._bounds[grid], self._last_movable[grid] = bounds, grid.start
            self._handles[grid] = [_NONE] * grid.stop
        self._grids = {grid.number: grid for grid in self._chain}
        floors, totals = zip(*self._bounds.values(), strict=True)
        self.floor_bytes, self.total_bytes = floor, total = min(floors), max(totals)
        if self.used_bytes:
            starts = [
                floor,
                *(min(max(at, floor), total) for at in starts[1:]),
                *[total] * len(new),
            ]
        else:
            share = (total - floor) // len(self._chain)
            starts = [floor + n * share for n in range(len(self._chain))]
        self._placer.arrange(self._chain, starts, total)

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
        band, page = divmod(handle % (_MAX_BANDS * _BAND_PLACES), _BAND_PLACES)
        grid, page = self._grids.get(band), self._moved.get(handle, page)
        if not (handle and grid and page < grid.stop and self._handles[grid][page] == handle):
            raise PoolError(f"handle {handle} is stale: its page was already freed")
        return grid, page

    def _grid(self, band: int) -> Grid:
        if band not in self._grids:
            raise PoolError(f"the pool has no band {band}")
        return self._grids[band]
