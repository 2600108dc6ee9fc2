"""Places records in a slab. A hand goes round it, and the next record is written at the hand.

    | behind | behind |  hand ->   | ahead | ahead |     | ahead |
                         |-- room -----------|

A record in the hand's way is evicted or passed over. That is the CLOCK policy, and it keeps writes
large and nearly sequential with pages of any size.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter

from kvcluster.store.disk.records import Record

_MAX_LAPS = 3
MAX_STEPS = 512
"""The most records that one call of `make_room` looks at."""

Clearer = Callable[[Record, int], bool]
"""Evicts a record and returns True, or spares it. It is told the laps gone in search of room."""


class Ring:
    def __init__(self, capacity_bytes: int, records: Iterable[Record] = (), hand: int = 0) -> None:
        """The records do not overlap, and none lies across the hand."""
        self._capacity_bytes = capacity_bytes
        self._hand = hand
        self._travelled = 0
        self.is_seeking = False
        """The last `make_room` broke off its search, and the next goes on with it."""
        ordered = sorted(records, key=attrgetter("offset"))
        self._behind = deque(each for each in ordered if each.offset < hand)
        self._ahead = deque(ordered[len(self._behind) :])

    def __iter__(self) -> Iterator[Record]:
        """In the order in which the hand will reach them."""
        return chain(self._ahead, self._behind)

    def make_room(self, stride: int, num_pages: int, clear: Clearer) -> tuple[int, int]:
        """Returns an offset, and how many of the pages fit there. Then call `place`, unless none
        does."""
        travelled, self.is_seeking = self._travelled if self.is_seeking else 0, False
        for _ in range(MAX_STEPS):
            if (laps := travelled // self._capacity_bytes) >= _MAX_LAPS:
                return self._hand, 0
            ahead = self._ahead[0] if self._ahead else None
            count = ((ahead.offset if ahead else self._capacity_bytes) - self._hand) // stride
            if count < num_pages and ahead and clear(ahead, laps):
                self._ahead.popleft()
            elif count:
                return self._hand, min(count, num_pages)
            elif ahead:
                ahead.is_used = False
                travelled += ahead.end - self._hand
                self.place(self._ahead.popleft())
            else:
                travelled += self._capacity_bytes - self._hand
                self._ahead, self._behind, self._hand = self._behind, self._ahead, 0
        self._travelled, self.is_seeking = travelled, True
        return self._hand, 0

    def place(self, record: Record) -> None:
        self._behind.append(record)
        self._hand = record.end

    def take_back(self, record: Record) -> None:
        """Undoes `place`, unless the hand has moved on."""
        if self._behind and self._behind[-1] is record:
            self._hand = self._behind.pop().offset
