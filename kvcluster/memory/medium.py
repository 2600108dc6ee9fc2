"""What every kind of memory offers, and how pages in one are named."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from kvcluster.memory.extents import Extent, joined


class Medium(Protocol):
    """The bytes under a tier or a window. A medium knows nothing of keys or leases.

    Every method returns only when the hardware has finished, also when it raises.
    """

    num_bytes: int
    batch_bytes: int
    """How much a socket should take from it, or give it, at a time."""

    def readable(self, extents: Sequence[Extent]) -> AbstractContextManager[list[memoryview]]:
        """Gives the extents' bytes in host memory, valid for the block."""

    def writable(self, extents: Sequence[Extent]) -> AbstractContextManager[list[memoryview]]:
        """Gives host memory to fill. It is in the extents once the block has ended."""


class Slots(NamedTuple):
    """The places of some equally large pages in one medium."""

    medium: Medium
    offsets: Sequence[int]
    page_bytes: int

    @classmethod
    def packed(cls, medium: Medium, start: int, count: int, page_bytes: int) -> "Slots":
        return cls(medium, range(start, start + count * page_bytes, page_bytes), page_bytes)

    @property
    def num_bytes(self) -> int:
        return len(self.offsets) * self.page_bytes

    def part(self, start: int, stop: int) -> "Slots":
        return self._replace(offsets=self.offsets[start:stop])

    def extents(self) -> list[Extent]:
        """Returns the same bytes in the same order, with neighbouring pages as one extent."""
        return joined(self.offsets, self.page_bytes)
