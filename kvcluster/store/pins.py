"""Pages that a scheduler wants kept for a time. It takes no lock."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import NamedTuple

from kvcluster.store.leases import LeaseId
from kvcluster.store.records import DISK
from kvcluster.store.split_dict import SplitDict
from kvcluster.store.sweeper import SLICE_PAGES
from kvcluster.store.tiered_store import TieredStore

_MAX_SHARE = 0.5  # of each tier: the rest must stay free for loads and saves
_OWNER = b"pin"


class Pinned(NamedTuple):
    keys: list[bytes]
    expires_at: float


@dataclass(slots=True)
class _PinnedPage:
    size: int
    num_pins: int = 0


class _PinnedPages:
    """Those of one tier. A page that several pins share counts once."""

    def __init__(self) -> None:
        self.by_key = SplitDict[_PinnedPage]()
        self.num_bytes = 0

    def add(self, keys: list[bytes], sizes: list[int]) -> None:
        for page in self.by_key.setdefault(keys, map(_PinnedPage, sizes)):
            self.num_bytes += 0 if page.num_pins else page.size
            page.num_pins += 1

    def remove(self, keys: list[bytes]) -> None:
        pages = list(filter(None, self.by_key.find(keys)))
        for page in pages:
            page.num_pins -= 1
            self.num_bytes -= 0 if page.num_pins else page.size
        self.by_key.remove(compress(keys, [not page.num_pins for page in pages]))


class Pins:
    """A pin is a lease in each tier. It ends by its time, or by an invalidation.

    No call's cost grows with the other pins that are held.
    """

    def __init__(self, store: TieredStore, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._pages = {tier: _PinnedPages() for tier in (*reversed(range(store.num_tiers)), DISK)}
        self._held: dict[LeaseId, Pinned] = {}
        self._ends: list[tuple[float, LeaseId]] = []
        """A heap. It may also have the times of pins that have been replaced or have ended."""

    @property
    def num_bytes(self) -> int:
        return sum(pages.num_bytes for pages in self._pages.values())

    def names(self) -> list[bytes]:
        return list(dict.fromkeys(each.owner.removeprefix(_OWNER) for each in self._held))

    def get(self, name: bytes) -> Pinned | None:
        """Returns what the pin of that name holds, unless it has ended."""
        leases = (LeaseId(_OWNER + name, tier) for tier in self._pages)
        parts = [self._held[each] for each in leases if self._holds(each)]
        keys = [key for part in parts for key in part.keys]
        return Pinned(keys, parts[0].expires_at) if parts else None

    def set(self, name: bytes, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        """Replaces the pin of that name, and says whether each key is now pinned. A page is
        pinned in the lowest tier of memory that has it and has room for pins, or else on disk."""
        self.expire(max(len(keys), SLICE_PAGES))
        store, left = self._store, list(dict.fromkeys(keys))
        for tier in self._pages:
            self._end(lease_id := LeaseId(_OWNER + name, tier))
            if taken := self._take_room(tier, list(compress(left, store.has(left, tier)))):
                store.begin_read(lease_id, taken, math.inf, tiers=[tier])
                self._hold(lease_id, Pinned(taken, self._clock() + ttl_s))
                pinned = frozenset(taken)
                left = [key for key in left if key not in pinned]
        unpinned = frozenset(left)
        return [key not in unpinned for key in keys]

    def extend(self, name: bytes, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        """As `set`, but what the pin of that name holds here stays pinned."""
        held = pinned.keys if (pinned := self.get(name)) else []
        return self.set(name, [*held, *keys], ttl_s)[len(held) :]

    def expire(self, num_pages: int = SLICE_PAGES) -> bool:
        """Ends the void and the overdue pins of about so many pages. True if more may remain."""
        void, ends, now = self._store.leases.void_pins, self._ends, self._clock()
        while num_pages > 0 and (void or (ends and ends[0][0] <= now)):
            lease_id = void.pop() if void else heapq.heappop(ends)[1]
            num_pages -= 1 if self._holds(lease_id) else 1 + self._end(lease_id)
        return num_pages <= 0

    def _holds(self, lease_id: LeaseId) -> bool:
        held = self._held.get(lease_id)
        return bool(held and held.expires_at > self._clock() and self._store.renew(lease_id, 0))

    def _hold(self, lease_id: LeaseId, pinned: Pinned) -> None:
        self._store.leases.make_pin(lease_id)
        self._held[lease_id] = pinned
        heapq.heappush(self._ends, (pinned.expires_at, lease_id))
        if len(self._ends) > 2 * len(self._held) + 64:
            self._ends = [(held.expires_at, each) for each, held in self._held.items()]
            heapq.heapify(self._ends)

    def _end(self, lease_id: LeaseId) -> int:
        """Returns how many pages it held."""
        if (held := self._held.pop(lease_id, None)) is None:
            return 0
        self._store.release(lease_id)
        self._pages[lease_id.number].remove(held.keys)
        return len(held.keys)

    def _take_room(self, tier: int, keys: list[bytes]) -> list[bytes]:
        """Returns the first keys that fit the tier's room for pins, and counts them."""
        pages, sizes = self._pages[tier], self._store.sizes_of(keys)
        room = self._store.capacity_of(tier) * _MAX_SHARE - pages.num_bytes
        pairs = zip(pages.by_key.has(keys), sizes, strict=True)
        totals = accumulate(0 if is_pinned else size for is_pinned, size in pairs)
        count = sum(total <= room for total in totals)
        pages.add(keys[:count], sizes[:count])
        return keys[:count]
