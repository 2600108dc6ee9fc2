"""Chooses where a new page goes, and which pages must move out of its way.

    borders[0]        [1]           [2]              [3]
    | up  ->           |   float     |        <- down |

A band takes a hole between its borders first. Without one it pushes a border by a page, and the
pages there move to holes of their own band, which may push its far border in turn. A border
passes over immovable pages. They stay behind as strays until they are freed or their place is
needed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvcluster.pool.occupancy import Grid

MAX_PINS_PASSED = 256
"""In one search for a page to clear."""
MAX_TRIES = 16
"""Pages that one allocation may try to clear and give up on."""
RETRIES_PER_PAGE = 16
"""After a failed search, the next waits until one such part of the largest page has been freed."""


class Relocation(NamedTuple):
    grid: Grid
    source: int
    destination: int
    depth: int
    """Deeper relocations clear the destinations of shallower ones, and so go first."""


class Placer:
    def __init__(self) -> None:
        self.borders = [0]
        self._num_bands = 0
        self._taken: list[tuple[Grid, int]] = []
        self._relocations: list[Relocation] = []
        self._leaving: dict[tuple[Grid, int], int] = {}
        self._tries_left = 0
        self._free_bytes = 0
        self._retry_step = 0
        self._retry_at: dict[Grid, int] = {}

    def arrange(self, chain: Sequence[Grid], starts: Sequence[int], total_bytes: int) -> None:
        """Takes the bands in address order, each with its lower border."""
        self.borders = [*starts, total_bytes]
        self._num_bands = len(chain)
        self._retry_step = max(grid.page_bytes for grid in chain) // RETRIES_PER_PAGE
        self._retry_at = {}
        for position, grid in enumerate(chain):
            grid.position = position

    def hole(self, grid: Grid) -> int | None:
        """The vacant page between the band's borders that is nearest to its end of the buffer."""
        return grid.vacant.find(*self._home(grid), highest=self._grows_down(grid))

    def holes(self, grid: Grid, count: int) -> range:
        """`hole`, and the vacant pages that follow it inward, up to `count` in all."""
        if (page := self.hole(grid)) is None:
            return range(0)
        (start, stop), vacant = self._home(grid), grid.vacant.bits
        if self._grows_down(grid):
            start = max(start, page + 1 - count)
            return range(max(vacant.rfind(0, start, page) + 1, start), page + 1)
        stop = min(stop, page + count)
        taken = vacant.find(0, page, stop)
        return range(page, stop if taken < 0 else taken)

    def make_room(self, grid: Grid, free_bytes: int) -> tuple[int, list[Relocation]] | None:
        """Takes a page and the relocations' destinations. Their sources are left taken."""
        self._free_bytes = free_bytes
        # The store asks again after each small eviction, and a failed search is costly.
        tries = self._tries_left = MAX_TRIES if free_bytes >= self._retry_at.get(grid, 0) else 0
        if not tries and grid.vacant.find(grid.start, grid.stop) is None:
            return None
        page = self._place(grid, depth=0, steps=(-1, 1))
        relocations = self._relocations
        if self._tries_left < tries and not relocations:
            self._retry_at[grid] = free_bytes + self._retry_step
        self._taken, self._relocations, self._leaving = [], [], {}
        return None if page is None else (page, relocations)

    def forget_failures(self) -> None:
        """Call it when a page becomes movable, since it may have been what stood in the way."""
        self._retry_at.clear()

    def _place(self, grid: Grid, depth: int, steps: Sequence[int]) -> int | None:
        page = self.hole(grid)
        if page is None and depth < self._num_bands:
            # Growing into free space comes before anything that moves pages.
            options = sorted(self._options(grid, steps), key=lambda o: not grid.vacant.bits[o[0]])
            for option, step in options:
                if self._clear(grid, option, step, depth):
                    return option
        if page is None:  # a stray is better than an eviction
            page = grid.vacant.find(grid.start, grid.stop, highest=self._grows_down(grid))
        if page is not None:
            self._take(grid, page)
        return page

    def _options(self, grid: Grid, steps: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Pages worth clearing, each with the way in which it pushes a border, or 0."""
        start, stop = self._home(grid)
        if (page := _unpinned(grid, start, stop, self._grows_down(grid))) is not None:
            yield page, 0
        for step in steps:
            bounds = (max(stop, grid.start), grid.stop) if step > 0 else (grid.start, start)
            if (page := _unpinned(grid, *bounds, highest=step < 0)) is not None:
                yield page, step

    def _clear(self, grid: Grid, page: int, step: int, depth: int) -> bool:
        """Takes the page and finds its occupants other places, or changes nothing."""
        occupants = list(grid.occupants(page))
        if occupants and (self._tries_left <= 0 or not self._may_move(occupants, depth)):
            return False
        before = list(self.borders), len(self._taken), len(self._relocations), dict(self._leaving)
        self._take(grid, page)
        self._push_borders(grid, page, step)
        moving = [each for each in occupants if each not in self._leaving]
        self._leaving.update(dict.fromkeys(moving, depth))
        for other, source in moving:
            away = 1 if other.position > grid.position else -1
            destination = self._place(other, depth + 1, (away,))
            if destination is None:
                self._tries_left -= 1
                self._undo(*before)
                return False
            self._relocations.append(Relocation(other, source, destination, depth))
        return True

    def _may_move(self, occupants: list[tuple[Grid, int]], depth: int) -> bool:
        """No page moves twice, and one that is already leaving must be gone in time."""
        if any(other.page_bytes > self._free_bytes for other, _ in occupants):
            return False
        in_time = all(self._leaving.get(each, depth) >= depth for each in occupants)
        return in_time and set(occupants).isdisjoint(self._taken)

    def _push_borders(self, grid: Grid, page: int, step: int) -> None:
        if step > 0:
            for n in range(grid.position + 1, self._num_bands):
                self.borders[n] = max(self.borders[n], (page + 1) * grid.page_bytes)
        elif step < 0:
            for n in range(1, grid.position + 1):
                self.borders[n] = min(self.borders[n], page * grid.page_bytes)

    def _take(self, grid: Grid, page: int) -> None:
        grid.take(page)
        self._taken.append((grid, page))

    def _undo(
        self,
        borders: list[int],
        num_taken: int,
        num_relocations: int,
        leaving: dict[tuple[Grid, int], int],
    ) -> None:
        for grid, page in self._taken[num_taken:]:
            grid.release(page)
        del self._taken[num_taken:], self._relocations[num_relocations:]
        for grid, page in (*self._leaving, *self._taken):
            grid.take(page)
        self.borders, self._leaving = borders, leaving

    def _home(self, grid: Grid) -> tuple[int, int]:
        return grid.inside(self.borders[grid.position], self.borders[grid.position + 1])

    def _grows_down(self, grid: Grid) -> bool:
        return 0 < grid.position == self._num_bands - 1


def _unpinned(grid: Grid, start: int, stop: int, highest: bool) -> int | None:
    """The first page in the range that the band does not hold and no immovable page overlaps."""
    stop = min(stop, grid.stop)
    for _ in range(MAX_PINS_PASSED):
        page = grid.unused.find(start, stop, highest=highest)
        if page is None or (span := grid.immovable_span(page)) is None:
            return page
        start, stop = (start, span[0]) if highest else (span[1], stop)
    return None
