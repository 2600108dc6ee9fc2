"""Which bytes of the buffer are taken, as each band sees them on its own grid of pages.

small  | a | a |   | x | x | x |   |   |   |      a, B: live pages
large  |    x    |    B    |         |            x: overlapped by another band's page
"""

from collections.abc import Iterator

import numpy as np

from kvcluster.pool.bitmap import Bitmap


class Grid:
    """One band's pages, by number."""

    def __init__(self, number: int, page_bytes: int, pages: range) -> None:
        self.number = number
        self.position = 0
        """In the chain."""
        self.page_bytes = page_bytes
        self.start, self.stop = pages.start, pages.stop
        self.others: list[Grid] = []
        self.unused = Bitmap(self.stop)
        """Pages that this band does not hold. Another band's may overlap them."""
        self.vacant = Bitmap(self.stop)
        """Pages that nothing overlaps."""
        self.immovable = bytearray(self.stop)
        self.unused.add(0, self.stop)
        self.vacant.add(self.start, self.stop)

    @property
    def is_empty(self) -> bool:
        return 0 not in self.unused.bits

    def join(self, others: list["Grid"]) -> None:
        """Shares the buffer with these from now on. They may already hold pages."""
        for other in others:
            edges = np.diff(np.frombuffer(other.unused.bits, np.int8), prepend=1, append=1)
            for start, stop in np.flatnonzero(edges).reshape(-1, 2).tolist():
                self.vacant.discard(*other._overlapped(start, self, stop - start))
            other.others.append(self)
        self.others = list(others)

    def leave(self) -> None:
        for other in self.others:
            other.others.remove(self)

    def inside(self, low: int, high: int) -> tuple[int, int]:
        """The start and stop of the usable pages that lie wholly in a range of bytes."""
        return max(-(-low // self.page_bytes), self.start), min(high // self.page_bytes, self.stop)

    def take(self, page: int, count: int = 1) -> None:
        self.unused.discard(page, page + count)
        self.vacant.discard(page, page + count)
        for other in self.others:
            other.vacant.discard(*self._overlapped(page, other, count))

    def release(self, page: int, count: int = 1) -> None:
        """If a page was taken on top of these, `take` it again afterwards."""
        self.unused.add(page, page + count)
        self.vacant.add(page, page + count)
        self.immovable[page : page + count] = bytes(count)
        for other in self.others:
            start, stop = self._overlapped(page, other, count)
            if start < stop and not other.is_clear(start):
                start += 1
            if start < stop and not other.is_clear(stop - 1):
                stop -= 1
            other.vacant.add(start, stop)

    def is_clear(self, page: int) -> bool:
        for other in self.others:
            if other.unused.bits.find(0, *self._overlapped(page, other)) >= 0:
                return False
        return bool(self.unused.bits[page])

    def occupants(self, page: int) -> Iterator[tuple["Grid", int]]:
        """The other bands' pages that overlap this one."""
        for other in self.others:
            for each in range(*self._overlapped(page, other)):
                if not other.unused.bits[each]:
                    yield other, each

    def immovable_span(self, page: int) -> tuple[int, int] | None:
        """Returns the ends of a run of pages, this among them, that an immovable page rules out."""
        if self.immovable[page]:
            return page, page + 1
        for other in self.others:
            if (found := other.immovable.find(1, *self._overlapped(page, other))) >= 0:
                return other._overlapped(found, self)
        return None

    def _overlapped(self, page: int, other: "Grid", count: int = 1) -> tuple[int, int]:
        low, high = page * self.page_bytes, (page + count) * self.page_bytes
        start, stop = low // other.page_bytes, -(-high // other.page_bytes)
        if other.start <= start and stop <= other.stop:  # the common case, on the hottest path
            return start, stop
        return max(start, other.start), min(stop, other.stop)
