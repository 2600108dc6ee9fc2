"""One tier of a store: its pages by key, their slots, and the order in which they go.

Only the store's own modules see a `Tier`. Leases and the rules between tiers are in
tiered_store.py.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, repeat
from typing import TypeVar

from kvcluster.keys.ranks import group_of, groups_of
from kvcluster.pool.allocator import Allocator, Handle
from kvcluster.store.eviction.due_times import postpone
from kvcluster.store.eviction.order import EvictionOrder
from kvcluster.store.records import Event, Location, Page, Removed, Stored, TierUse

Item = TypeVar("Item")
Evictable = Callable[[Page], bool] | None
"""Says whether a page may be evicted. None allows all that are unleased."""


class Tier:
    def __init__(
        self,
        number: int,
        allocator: Allocator,
        clock: Callable[[], float],
        events: list[Event],
        lower: "Tier | None",
    ) -> None:
        self.number = number
        self.allocator = allocator
        self.lower = lower
        self.pages: dict[bytes, Page] = {}
        """The readable ones."""
        self.order = EvictionOrder()
        self.by_namespace: Counter[bytes] = Counter()
        self.by_group: Counter[int] = Counter()
        self.capacity_bytes = allocator.geometry.total_bytes - allocator.geometry.floor_bytes
        self.spare_bytes = self.unleased_bytes = self.saved_bytes = 0
        self.peak_save_bytes = 0
        """The most that one write has added lately."""
        self._num_evictions = self._num_lost = 0
        self._clock = clock
        self._events = events
        self._page_bytes = [band.page_bytes for band in allocator.geometry.bands]
        self._copying: dict[bytes, Page] = {}

    @property
    def room_bytes(self) -> int:
        """What a writer could have if it evicted every unleased page."""
        return self.allocator.free_bytes + self.unleased_bytes

    @property
    def is_copying(self) -> bool:
        return bool(self._copying)

    def page_bytes(self, key: bytes) -> int:
        return self._page_bytes[group_of(key)]

    def bytes_of(self, keys: Sequence[bytes]) -> int:
        if len(self._page_bytes) == 1:
            return len(keys) * self._page_bytes[0]
        return sum(map(self._page_bytes.__getitem__, groups_of(keys)))

    def find(self, keys: Iterable[bytes]) -> list[Page | None]:
        return list(map(self.pages.get, keys))

    def locations(self, pages: Sequence[Page]) -> Iterator[Location]:
        offsets = self.allocator.offsets([page.handle for page in pages])
        # This takes a third of the time that calling `Location` for each would.
        return map(tuple.__new__, repeat(Location), zip(repeat(self.number), offsets))

    def hold(self, pages: Sequence[Page]) -> None:
        """Adds a lease to each page, so that it is neither evicted nor moved."""
        first = []
        for page in pages:
            if not page.num_leases:
                first.append(page)
            page.num_leases += 1
        self.allocator.make_immovable([page.handle for page in first])
        self._leave_order(first)

    def let_go(self, pages: Sequence[Page]) -> None:
        """Undoes `hold`, and frees the slots of pages that are uncommitted or were invalidated."""
        kept, unlisted, listed = list[Page](), list[Page](), self.pages.get
        for page in reversed(pages):
            if page.committed:
                page.num_leases -= 1
            if not page.num_leases:
                (kept if listed(page.key) is page else unlisted).append(page)
        self.allocator.free([page.handle for page in unlisted])
        self.allocator.make_movable([page.handle for page in kept if page.key not in self._copying])
        self._join_order(kept)

    def allocate(self, keys: Sequence[bytes], handles: list[Handle], evictable: Evictable) -> bool:
        """Adds to `handles` one for each key, evicting as it must. False if it ran out of room."""
        wanted_bytes = self.bytes_of(keys)
        for band, run in groupby(groups_of(keys)):
            count = len(list(run))
            while count:
                if some := self.allocator.allocate(band, count):
                    handles += some
                    count -= len(some)
                    wanted_bytes -= len(some) * self._page_bytes[band]
                elif not (victims := self._victims(wanted_bytes, evictable)):
                    return False
                elif self.allocator.could_make_room(band):
                    self._evict(victims)
                elif evictable is not None or not self.end_copy():
                    return False
        return True

    def commit(self, pages: list[Page]) -> tuple[list[Page], int]:
        """Makes a lease's written pages readable. Returns the pages that the lease now holds, and
        the bytes added. Where another writer was faster, its page takes the place of ours."""
        written, add = [page for page in pages if not page.committed], self.pages.setdefault
        added = [page for page in written if add(page.key, page) is page]
        for page in added:
            page.committed, page.num_leases = True, 1
        if len(added) < len(written):
            late = [page for page in written if not page.committed]
            self.allocator.free([page.handle for page in late])
            self.hold([self.pages[page.key] for page in late])
            pages = [page if page.committed else self.pages[page.key] for page in pages]
        self._set_spare(pages, False)
        if keys := [page.key for page in added]:
            self.by_namespace.update([page.origin.namespace for page in added])
            self.by_group.update(groups_of(keys))
            self._events.append(Stored(self.number, keys))
        return pages, self.bytes_of(keys)

    def note_saved(self, num_bytes: int) -> None:
        self.saved_bytes += num_bytes
        self.peak_save_bytes = max(num_bytes, self.peak_save_bytes * 15 // 16)

    def invalidate(self, pages: Sequence[Page]) -> None:
        """The pages stop being readable now. A leased one keeps its slot until it is let go."""
        unleased = [page for page in pages if not page.num_leases]
        self._leave_order(unleased)
        self._unlist(pages)
        self.allocator.free([page.handle for page in unleased])
        if pages:
            self._events.append(Removed(self.number, [page.key for page in pages], "invalidated"))

    def mark_spare(self, keys: Sequence[bytes], is_spare: bool) -> None:
        found = filter(None, map(self.pages.get, reversed(keys)))
        unleased = [page for page in self._set_spare(found, is_spare) if not page.num_leases]
        self.order.remove(unleased)
        self.order.add(unleased)

    def coldest(self, num_bytes: float = math.inf, max_pages: float = math.inf) -> list[Page]:
        """Returns the next victims, in order, until they cover `num_bytes`."""
        pages: list[Page] = []
        for page in self.order:
            if num_bytes <= 0 or len(pages) == max_pages:
                break
            pages.append(page)
            num_bytes -= self.page_bytes(page.key)
        return pages

    def begin_copy(self, pages: Sequence[Page]) -> None:
        """Keeps unleased pages in place, but as cold and as evictable as before."""
        self._copying = {page.key: page for page in pages}
        self.allocator.make_immovable([page.handle for page in pages])

    def end_copy(self) -> bool:
        """True if what was read is right: no page went, and no writer needed them moved."""
        pages, self._copying = self._copying, {}
        self.allocator.make_movable([p.handle for p in pages.values() if not p.num_leases])
        return bool(pages)

    def use(self, num_leases: int) -> TierUse:
        bands = enumerate(self.allocator.geometry.bands)
        return TierUse(
            capacity_bytes=self.capacity_bytes,
            used_bytes=self.allocator.used_bytes,
            spare_bytes=self.spare_bytes,
            num_pages=len(self.pages),
            num_leases=num_leases,
            num_evictions=self._num_evictions,
            num_lost=self._num_lost,
            bytes_by_band={band.spec.name: self.by_group[n] * band.page_bytes for n, band in bands},
        )

    def _victims(self, wanted_bytes: int, evictable: Evictable) -> list[Page]:
        """Returns as many as would leave `wanted_bytes` free, if they may go, and at least one."""
        victims: list[Page] = []
        lacking_bytes, sizes = wanted_bytes - self.allocator.free_bytes, self._page_bytes
        for page in self.order if lacking_bytes > 0 else filter(None, [self.order.victim()]):
            if evictable and not evictable(page):
                break
            victims.append(page)
            lacking_bytes -= sizes[page.key[0]]
            if lacking_bytes <= 0:
                break
        return victims

    def _evict(self, victims: list[Page]) -> None:
        spare = [page.key for page in victims if page.is_spare]
        last = [page.key for page in victims if not page.is_spare]
        self._leave_order(victims)
        self._unlist(victims)
        self.allocator.free([page.handle for page in victims])
        self._num_evictions += len(victims)
        removals = Removed(self.number, spare, "spare"), Removed(self.number, last, "evicted")
        self._events += [each for each in removals if each.keys]
        self._num_lost += len(last) - (self.lower._take_over(last[::-1]) if self.lower else 0)

    def _take_over(self, chain: list[bytes]) -> int:
        """The tier above has evicted these, so the copies here become this tier's newest pages.
        Tails leave that tier before their prefixes, and so they leave this one first too."""
        copies = list(filter(None, self.find(chain)))
        self.hold(copies)
        postpone(copies, repeat(self._clock()))
        self.let_go(copies)
        return len(copies)

    def _join_order(self, pages: list[Page]) -> None:
        self.order.add(pages)
        self.unleased_bytes += self.bytes_of([page.key for page in pages])

    def _leave_order(self, pages: Sequence[Page]) -> None:
        self.order.remove(pages)
        self.unleased_bytes -= self.bytes_of([page.key for page in pages])

    def _unlist(self, pages: Sequence[Page]) -> None:
        keys = [page.key for page in pages]
        if self._copying and not self._copying.keys().isdisjoint(keys):
            self.end_copy()
        self._set_spare(pages, False)
        for key in keys:
            del self.pages[key]
        _deduct(self.by_group, groups_of(keys))
        _deduct(self.by_namespace, [page.origin.namespace for page in pages])

    def _set_spare(self, pages: Iterable[Page], is_spare: bool) -> list[Page]:
        """Returns the pages that it changed, once each."""
        changed = []
        for page in pages:
            if page.is_spare != is_spare:
                page.is_spare = is_spare
                changed.append(page)
        num_bytes = self.bytes_of([page.key for page in changed])
        self.spare_bytes += num_bytes if is_spare else -num_bytes
        return changed


def _deduct(counts: Counter[Item], items: Iterable[Item]) -> None:
    for item, run in groupby(items):
        counts[item] -= len(list(run))
        if not counts[item]:
            del counts[item]
