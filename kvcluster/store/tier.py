"""One tier of a store: its pages by key, their slots, and the order in which they go.

Only the store's own modules see a `Tier`. Leases and the rules between tiers are in
tiered_store.py.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, repeat
from operator import attrgetter

from kvcluster.keys.ranks import groups_of
from kvcluster.pool.allocator import Allocator, Handle
from kvcluster.pool.geometry import Footprint
from kvcluster.store.eviction.due_times import postpone
from kvcluster.store.eviction.order import EvictionOrder
from kvcluster.store.page_table import PageTable
from kvcluster.store.records import Event, Location, Origin, Page, Removed, Stored, Tenant, TierUse
from kvcluster.store.usage import LayoutUsage, TenantUsage, by_origin
from kvcluster.store.voids import Voids

Evictable = Callable[[Page, bool], bool] | None
"""Says whether a page may be evicted, given whether another tenant than the writer keeps it beyond
its share. None allows all that are unleased."""


def bytes_in(pages: Iterable[Page]) -> int:
    return sum(map(attrgetter("size"), pages))


class Tier:
    def __init__(
        self,
        number: int,
        allocator: Allocator,
        clock: Callable[[], float],
        events: list[Event],
        voids: Voids,
        lower: "Tier | None",
        tenant_share: float | None,
    ) -> None:
        self.number = number
        self.allocator = allocator
        self.lower = lower
        self.pages = PageTable(voids)
        voids.listings[number] = self.pages.lists
        self.order = EvictionOrder(by_tenant=tenant_share is not None)
        self.layouts = LayoutUsage([band.spec.name for band in allocator.geometry.bands])
        self.tenants = TenantUsage(math.inf)
        self.was_held_back = False
        """The last `allocate` stopped at a victim that its `evictable` refused."""
        self._tenant_share = tenant_share
        self.spare_bytes = self.unleased_bytes = self.saved_bytes = 0
        self.peak_save_bytes = 0
        """The most that one write has added lately."""
        self._num_evictions = self._num_lost = 0
        self._clock = clock
        self._events = events
        self._voids = voids
        self._page_bytes = [band.page_bytes for band in allocator.geometry.bands]
        self._copying: dict[bytes, Page] = {}
        self.lay_out(None)

    @property
    def room_bytes(self) -> int:
        """What a writer could have if it evicted every unleased page."""
        return self.allocator.free_bytes + self.unleased_bytes

    @property
    def is_copying(self) -> bool:
        return bool(self._copying)

    @property
    def capacity_bytes(self) -> int:
        return self.allocator.capacity_bytes

    def share_for(self, tenant: Tenant) -> float:
        """Returns the most that a tenant could hold, given what others keep within their shares."""
        if self._tenant_share is None:
            return math.inf
        excess = self.tenants.excess({})
        excess.pop(tenant, None)
        unclaimed = self.allocator.free_bytes + self.spare_bytes + sum(excess.values())
        return max(self.tenants.limit_bytes, unclaimed + self.tenants.bytes[tenant])

    def room_for(self, tenant: Tenant) -> float:
        return min(self.room_bytes, self.share_for(tenant))

    def lay_out(self, footprint: Footprint | None) -> dict[int, int]:
        """Returns a layout's bands by page size. A new layout can change the tier's capacity."""
        bands = self.allocator.bands_for(footprint) if footprint else {}
        if self._tenant_share is not None:
            self.tenants.limit_bytes = self._tenant_share * self.capacity_bytes
        return bands

    def sizes_of(self, keys: Sequence[bytes], origin: Origin) -> list[int]:
        if origin.profile:
            return origin.profile.sizes_of(keys)
        return list(map(self._page_bytes.__getitem__, groups_of(keys)))

    def find(self, keys: Iterable[bytes]) -> list[Page | None]:
        return self.pages.find(keys)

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
        kept, unlisted = list[Page](), list[Page]()
        for page in reversed(pages):
            if page.committed:
                page.num_leases -= 1
            if not page.num_leases:
                (kept if page.segment else unlisted).append(page)
        self._free(unlisted)
        self.allocator.make_movable([page.handle for page in kept if page.key not in self._copying])
        self._join_order(kept)

    def allocate(self, keys: Sequence[bytes], origin: Origin, evictable: Evictable) -> list[Page]:
        """Returns a page for as many of the first keys as it can make room for."""
        sizes, handles = self.sizes_of(keys, origin), list[Handle]()
        self.was_held_back = False
        if origin.profile is None:
            bands = groups_of(keys)
        elif by_size := self.lay_out(origin.profile.footprint):
            bands = list(map(by_size.__getitem__, sizes))
        else:
            return []
        try:
            self._take_slots(bands, sizes, origin.salt, evictable, handles)
        except BaseException:  # moving a page to make room failed
            self._free(list(map(Page, keys, handles, repeat(origin), sizes)))
            raise
        return list(map(Page, keys, handles, repeat(origin), sizes))

    def commit(self, pages: list[Page]) -> tuple[list[Page], int]:
        """Makes a lease's written pages readable. Returns the pages that the lease now holds, and
        the bytes added. Where another writer was faster, its page takes the place of ours."""
        written = [page for page in pages if not page.committed]
        added = self.pages.add(written)
        for page in added:
            page.committed, page.num_leases = True, 1
        if len(added) < len(written):
            late = [page for page in written if not page.committed]
            self._free(late)
            self.hold(list(filter(None, self.find([page.key for page in late]))))
            pages = list(filter(None, (p if p.committed else self.pages.get(p.key) for p in pages)))
        self._set_spare(pages, False)
        if keys := [page.key for page in added]:
            self.layouts.add(added)
            self._events.append(Stored(self.number, keys))
        return pages, bytes_in(added)

    def note_saved(self, num_bytes: int) -> None:
        self.saved_bytes += num_bytes
        self.peak_save_bytes = max(num_bytes, self.peak_save_bytes * 15 // 16)

    def remove_void(self, pages: Sequence[Page]) -> None:
        """A leased one keeps its slot until it is let go."""
        if not pages:
            return
        unleased = [page for page in pages if not page.num_leases]
        self._leave_order(unleased)
        self._unlist(pages)
        self._free(unleased)
        self._events.append(Removed(self.number, [page.key for page in pages], "invalidated"))
        for origin, some in by_origin(pages):
            self._voids.note_gone(self.number, origin, [page.key for page in some])

    def mark_spare(self, keys: Sequence[bytes], is_spare: bool) -> None:
        found = filter(None, self.find(reversed(keys)))
        unleased = [page for page in self._set_spare(found, is_spare) if not page.num_leases]
        self.order.remove(unleased)
        self.order.add(unleased)

    def cold_runs(self) -> Iterator[list[Page]]:
        return self.order.runs(self.tenants.expected_excess())

    def coldest(self, num_bytes: float = math.inf, max_pages: float = math.inf) -> list[Page]:
        """Returns the next victims, in order, until they cover `num_bytes`."""
        pages: list[Page] = []
        for page in chain.from_iterable(self.cold_runs()):
            if num_bytes <= 0 or len(pages) == max_pages:
                break
            pages.append(page)
            num_bytes -= page.size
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
        return TierUse(
            capacity_bytes=self.capacity_bytes,
            used_bytes=self.allocator.used_bytes,
            spare_bytes=self.spare_bytes,
            num_pages=len(self.pages),
            num_leases=num_leases,
            num_evictions=self._num_evictions,
            num_lost=self._num_lost,
            bytes_by_band=self.layouts.by_sub_pool(),
            bytes_by_model=self.layouts.by_model(),
        )

    def _take_slots(
        self,
        bands: list[int],
        sizes: list[int],
        writer: Tenant,
        evictable: Evictable,
        handles: list[Handle],
    ) -> None:
        wanted_bytes = sum(sizes)
        self.tenants.note_write(writer, wanted_bytes)
        for band, run in groupby(bands):
            count, size = len(list(run)), sizes[len(handles)]
            while count:
                if some := self.allocator.allocate(band, count):
                    handles += some
                    count -= len(some)
                    wanted_bytes -= len(some) * size
                    self.tenants.change(writer, len(some) * size)
                elif not (victims := self._victims(wanted_bytes, writer, evictable)):
                    return
                elif self.allocator.could_make_room(band):
                    self._evict(victims)
                elif evictable is not None or not self.end_copy():
                    self.was_held_back = False
                    return

    def _victims(self, wanted_bytes: int, writer: Tenant, evictable: Evictable) -> list[Page]:
        """Returns as many as would leave `wanted_bytes` free, if they may go, and at least one."""
        victims: list[Page] = []
        lacking_bytes = wanted_bytes - self.allocator.free_bytes
        pages: Iterable[Page] = (
            self.order if lacking_bytes > 0 else filter(None, [self.order.victim()])
        )
        candidates: Iterable[tuple[Page, bool]] = zip(pages, repeat(False))
        if self._tenant_share is not None:
            candidates = self._fair_victims(wanted_bytes, writer)
        for page, is_excess in candidates:
            if evictable and not (evictable(page, is_excess) or self._voids.of_page(page.origin)):
                self.was_held_back = True
                break
            victims.append(page)
            lacking_bytes -= page.size
            if lacking_bytes <= 0:
                break
        return victims

    def _fair_victims(self, wanted_bytes: int, writer: Tenant) -> Iterator[tuple[Page, bool]]:
        """Stops where the writer would pass its share at the expense of a tenant within its own."""
        tenants, free_bytes = self.tenants, self.allocator.free_bytes
        excess, held_bytes = tenants.excess({writer: wanted_bytes}), tenants.bytes[writer]
        for page in chain.from_iterable(self.order.runs(excess)):
            tenant, free_bytes = page.origin.salt, free_bytes + page.size
            is_excess = tenant != writer and excess.get(tenant, 0) > 0
            if tenant == writer:
                held_bytes -= page.size
            elif is_excess:
                excess[tenant] -= page.size
            elif (
                not page.is_spare
                and held_bytes + min(free_bytes, wanted_bytes) > tenants.limit_bytes
            ):
                return
            yield page, is_excess and held_bytes < tenants.limit_bytes

    def _evict(self, victims: list[Page]) -> None:
        if void := self._voids.among(victims):
            self.remove_void(void)
            victims = [page for page in victims if page.segment]
        spare = [page.key for page in victims if page.is_spare]
        last = [page.key for page in victims if not page.is_spare]
        self._leave_order(victims)
        self._unlist(victims)
        self._free(victims)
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
        self.unleased_bytes += bytes_in(pages)

    def _leave_order(self, pages: Sequence[Page]) -> None:
        self.order.remove(pages)
        self.unleased_bytes -= bytes_in(pages)

    def _unlist(self, pages: Sequence[Page]) -> None:
        if self._copying and not self._copying.keys().isdisjoint(page.key for page in pages):
            self.end_copy()
        self._set_spare(pages, False)
        self.pages.remove(pages)
        self.layouts.add(pages, -1)

    def _free(self, pages: Sequence[Page]) -> None:
        self.allocator.free([page.handle for page in pages])
        self.tenants.remove(pages)

    def _set_spare(self, pages: Iterable[Page], is_spare: bool) -> list[Page]:
        """Returns the pages that it changed, once each."""
        changed = []
        for page in pages:
            if page.is_spare != is_spare:
                page.is_spare = is_spare
                changed.append(page)
        num_bytes = bytes_in(changed)
        self.spare_bytes += num_bytes if is_spare else -num_bytes
        return changed
