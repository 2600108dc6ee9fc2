"""A shard's pages by key. It does no I/O and takes no lock: its caller serialises calls."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby, repeat

from kvcluster.errors import PoolError
from kvcluster.keys.ranks import group_of, groups_of
from kvcluster.pool.allocator import Allocator, Handle
from kvcluster.store.catalogue import Catalogue
from kvcluster.store.eviction.order import EvictionOrder
from kvcluster.store.eviction.policy import EvictionPolicy, LeastRecentlyUsed
from kvcluster.store.invalidation import Selector
from kvcluster.store.records import Lease, LeaseId, Origin, Page


class EvictionRefusedError(Exception):
    """A reservation needs `num_bytes` more, and the next victim has no other copy yet."""

    def __init__(self, num_bytes: int) -> None:
        self.num_bytes = num_bytes


class Store:
    """A save is `reserve`, write, `commit`. A load is `pin`, read, `release`.

    `keys` are always a chain: one request's storage keys, first block first.
    """

    def __init__(
        self, allocator: Allocator, clock: Callable[[], float], policy: EvictionPolicy | None = None
    ) -> None:
        self.allocator = allocator
        self.policy = LeastRecentlyUsed() if policy is None else policy
        self.num_evictions = 0
        self.saved_bytes = 0
        self.peak_save_bytes = 0
        """The most that one save has added lately."""
        self.on_eviction: Callable[[list[bytes]], None] = lambda keys: None
        """It hears of the last copies that go, in that order."""
        self._copying: dict[bytes, Page] = {}
        self._clock = clock
        self._page_bytes = [band.page_bytes for band in allocator.geometry.bands]
        self._order = EvictionOrder()
        self._leases: dict[LeaseId, Lease] = {}
        self._catalogue = catalogue = Catalogue(self._page_bytes)
        self._pages = catalogue.pages
        self.pages_by_namespace, self.pages_by_group = catalogue.by_namespace, catalogue.by_group
        self.drain_changes = catalogue.drain_changes

    def __len__(self) -> int:
        return len(self._pages)

    def __contains__(self, key: object) -> bool:
        return key in self._pages

    @property
    def num_leases(self) -> int:
        return len(self._leases)

    @property
    def spare_bytes(self) -> int:
        return self._catalogue.spare_bytes

    def pin(
        self, lease_id: LeaseId, keys: Sequence[bytes], ttl_s: float, *, is_use: bool = True
    ) -> list[int | None]:
        """Each key's offset, or None if it is absent. Pinning again replaces the lease.

        What is read at the offsets is right only if `release` afterwards returns True.
        Without `is_use`, as for a spill, the pages stay as cold as they were.
        """
        found = list(map(self._pages.get, keys))
        pages = [page for page in found if page is not None]
        self._hold(pages)
        if is_use:
            _postpone(pages, repeat(self._clock() + self.policy.loaded()))
        self.release(lease_id)
        if pages:
            self._leases[lease_id] = Lease(pages, self._clock() + ttl_s)
        offsets = iter(self.allocator.offsets([page.handle for page in pages]))
        return [None if page is None else next(offsets) for page in found]

    def reserve(
        self,
        lease_id: LeaseId,
        keys: Sequence[bytes],
        origin: Origin | Mapping[bytes, Origin],
        *,
        even_if_present: bool = False,
        spare: Container[bytes] | None = None,
        worths: Sequence[float] | None = None,
    ) -> dict[int, int]:
        """Offsets to write, by position in `keys`, for the absent pages.

        It evicts but never waits: when the rest is leased, only the chain's head gets room.
        With `even_if_present` the positions have no gaps, and `commit` discards the duplicates.
        With `spare` it evicts only those keys and spare copies, or reserves nothing and raises
        `EvictionRefusedError`.
        With `worths`, one for each key, it takes a spill: the pages keep their worth, and get room
        only from pages that are worth less. With neither that nor `even_if_present`, it is a save.
        """
        if lease_id in self._leases:
            raise PoolError(f"lease {lease_id.number} is already in use")
        chain: list[Page | None] = (
            [None] * len(keys) if even_if_present else list(map(self._pages.get, keys))
        )
        found = [page for page in chain if page is not None]
        absent = [position for position, page in enumerate(chain) if page is None]
        lacking, now = [keys[position] for position in absent], self._clock()
        due_at = {key: now + worth for key, worth in zip(keys, worths or (), strict=False)}
        # Held first, or room for this chain's tail could be made from its own prefix.
        self._hold(found)
        lease = self._leases[lease_id] = Lease(
            found, math.inf, is_save=not (even_if_present or due_at), due_at=due_at
        )
        handles: list[Handle] = []
        try:
            for due, run in groupby(lacking, due_at.get):
                if not self._allocate(list(run), handles, spare, math.inf if due is None else due):
                    if spare is not None and self._demotion_would_help(spare):
                        raise EvictionRefusedError(
                            self._catalogue.num_bytes(lacking[len(handles) :])
                        )
                    break
        except BaseException:
            self.allocator.free(handles)
            self.release(lease_id)
            raise
        origins = repeat(origin) if isinstance(origin, Origin) else map(origin.__getitem__, lacking)
        for position, page in zip(absent, map(Page, lacking, handles, origins), strict=False):
            chain[position] = page
        lease.pages = [page for page in chain if page is not None]
        if not handles:
            self.commit(lease_id)  # all that it found is now wanted here, also if it was transient
        return dict(zip(absent, self.allocator.offsets(handles), strict=False))

    def commit(self, lease_id: LeaseId) -> bool:
        """Makes a reservation's pages, now fully written, readable. False if it is gone or void."""
        self.fill(lease_id)
        return self.release(lease_id)

    def fill(self, lease_id: LeaseId, transient: Container[bytes] = ()) -> None:
        """`commit`, but the pages stay leased. Those with a `transient` key go when unleased."""
        lease = self._leases.get(lease_id)
        if lease is None or lease.is_void:
            return
        pages = lease.pages
        written = [page for page in pages if not page.committed]
        num_found = pages.index(written[0]) if written else len(pages)
        added = self._catalogue.add(written)
        for page in added:
            page.committed, page.pins = True, 1
        if len(added) < len(written):  # another writer was faster
            late = [page for page in written if not page.committed]
            self.allocator.free([page.handle for page in late])
            self._hold([self._pages[page.key] for page in late])
            pages = lease.pages = [p if p.committed else self._pages[p.key] for p in pages]
        self._catalogue.keep([page for page in pages if page.key not in transient])
        self._grant(lease, num_found, added)

    def release(self, lease_id: LeaseId) -> bool:
        """Ends a lease and frees what it left uncommitted. True if it was good until now."""
        lease = self._leases.pop(lease_id, None)
        if lease is None:
            return False
        kept, unlisted, transient, listed = [], [], [], self._pages.get
        for page in reversed(lease.pages):
            if page.committed:
                page.pins -= 1
            if page.pins:
                continue
            if listed(page.key) is not page:  # never committed, or invalidated
                unlisted.append(page)
            elif page.transient:
                transient.append(page)
            else:
                kept.append(page)
        if transient or unlisted:
            self._unlink(transient)
            self.allocator.free([page.handle for page in (*transient, *unlisted)])
        self.allocator.unpin([page.handle for page in kept if page.key not in self._copying])
        self._order.add(kept)
        return not lease.is_void

    def renew(self, lease_id: LeaseId, ttl_s: float) -> bool:
        """True if a read lease is still good, which it then stays for `ttl_s`."""
        lease = self._leases.get(lease_id)
        if lease is None or lease.is_void:
            return False
        lease.expires_at = max(lease.expires_at, self._clock() + ttl_s)
        return True

    def invalidate(self, selector: Selector) -> list[bytes]:
        """Drops matching pages and voids the leases on any. Says which pages went."""
        matches = cache(selector.matches)
        for lease in self._leases.values():
            lease.is_void |= any(matches(page.origin) for page in lease.pages)
        doomed = [page for page in self._pages.values() if matches(page.origin)]
        self._unlink([page for page in doomed if page.pins])  # the last release frees the slot
        self._drop([page for page in doomed if not page.pins])
        return [page.key for page in doomed]

    def page_bytes(self, key: bytes) -> int:
        return self._page_bytes[group_of(key)]

    def mark_spare(self, keys: Sequence[bytes], is_spare: bool = True) -> None:
        """A peer now keeps these, so they go first. Saving or receiving one again undoes it."""
        found = filter(None, map(self._pages.get, reversed(keys)))
        unleased = [page for page in self._catalogue.set_spare(found, is_spare) if not page.pins]
        self._order.remove(unleased)
        self._order.add(unleased)

    def by_coldness(self) -> Iterator[list[Page]]:
        """The unleased pages in runs of equals, next victim first, until the store changes."""
        return self._order.runs()

    def coldest(self, num_bytes: int, max_pages: int) -> list[Page]:
        """The next victims, in order, until they cover `num_bytes`."""
        pages: list[Page] = []
        for page in self._order:
            if num_bytes <= 0 or len(pages) == max_pages:
                break
            pages.append(page)
            num_bytes -= self.page_bytes(page.key)
        return pages

    def begin_copy(self, keys: Sequence[bytes]) -> list[int]:
        """Offsets of unleased pages, which stay in place, as cold and as evictable as before."""
        self._copying = {key: self._pages[key] for key in keys}
        handles = [page.handle for page in self._copying.values()]
        self.allocator.pin(handles)
        return self.allocator.offsets(handles)

    def end_copy(self) -> bool:
        """True if what was read is right: no page went, and no writer needed them moved."""
        pages, self._copying = self._copying, {}
        self.allocator.unpin([page.handle for page in pages.values() if not page.pins])
        return bool(pages)

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return list(map(self._pages.__contains__, keys))

    def keep_only(self, owner: bytes, held: Collection[int], next_number: int) -> None:
        """Releases the owner's leases that it has numbered and no longer holds."""
        for lease_id in list(self._leases):
            if (
                lease_id.owner == owner
                and lease_id.number < next_number
                and lease_id.number not in held
            ):
                self.release(lease_id)

    def owner_exited(self, owner: bytes, grace_s: float) -> None:
        """Its leases expire after `grace_s`, by when its device has stopped writing too."""
        for lease_id, lease in self._leases.items():
            if lease_id.owner == owner:
                lease.expires_at = min(lease.expires_at, self._clock() + grace_s)

    def expire(self) -> int:
        """Releases overdue leases, and says how many."""
        now = self._clock()
        overdue = [lease_id for lease_id, lease in self._leases.items() if lease.expires_at <= now]
        for lease_id in overdue:
            self.release(lease_id)
        return len(overdue)

    def check_invariants(self) -> None:
        self.allocator.check_invariants()
        leased = [page for lease in self._leases.values() for page in lease.pages]
        pins = Counter(page.handle for page in leased if page.committed)
        stored = self._pages.values()
        owned = {page.handle: page for page in (*stored, *leased)}.values()
        offsets = self.allocator.offsets([page.handle for page in owned])
        rules = self._catalogue.invariants() | {
            "pins match leases": all(page.pins == pins[page.handle] for page in owned),
            "transient pages are leased": all(page.pins for page in stored if page.transient),
            "unleased pages are evictable": Counter(self._order)
            == Counter(page for page in stored if not page.pins),
            "no page shares a slot": len(set(offsets)) == len(owned),
            "no slot has leaked": self.allocator.used_bytes
            == self._catalogue.num_bytes(page.key for page in owned),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise PoolError(f"the store's invariants are broken: {', '.join(broken)}")

    def _hold(self, pages: Sequence[Page]) -> None:
        first = []
        for page in pages:
            if not page.pins:
                first.append(page)
            page.pins += 1
        self.allocator.pin([page.handle for page in first])
        self._order.remove(first)

    def _grant(self, lease: Lease, num_found: int, added: Sequence[Page]) -> None:
        pages, now = lease.pages, self._clock()
        if lease.due_at:
            for page in pages:  # of several chains, so one's worth says nothing of another's
                page.due_at = max(page.due_at, lease.due_at[page.key])
        elif lease.is_save:
            lease.is_save = False  # a second `fill` is not a second request
            added_bytes = self._catalogue.num_bytes([page.key for page in added])
            self.saved_bytes += added_bytes
            self.peak_save_bytes = max(added_bytes, self.peak_save_bytes * 15 // 16)
            granted, num_shared = self.policy.saved([page.key for page in pages], num_found)
            for page in pages[num_shared:]:
                page.due_at = -math.inf
            due_at = {seconds: now + seconds for seconds in set(granted)}  # one float for a run
            _postpone(pages, map(due_at.__getitem__, reversed(granted)))
        else:
            _postpone(pages, repeat(now + self.policy.loaded()))

    def _allocate(
        self,
        keys: list[bytes],
        handles: list[Handle],
        spare: Container[bytes] | None,
        due_at: float,
    ) -> bool:
        """Adds to `handles` one for each key, evicting as it must. False if it ran out of room."""
        wanted_bytes = self._catalogue.num_bytes(keys)
        for band, run in groupby(groups_of(keys)):
            count = len(list(run))
            while count:
                if some := self.allocator.allocate(band, count):
                    handles += some
                    count -= len(some)
                    wanted_bytes -= len(some) * self._page_bytes[band]
                elif not (victims := self._victims(wanted_bytes, spare, due_at)):
                    return False
                elif self.allocator.could_make_room(band):
                    last_copies = [page.key for page in victims if not page.is_spare]
                    self._drop(victims)
                    self.num_evictions += len(victims)
                    self.on_eviction(last_copies)
                elif spare is not None or not self.end_copy():
                    return False
        return True

    def _victims(
        self, wanted_bytes: int, spare: Container[bytes] | None, due_at: float
    ) -> list[Page]:
        """The next to go: as many as leave `wanted_bytes` free, if they may, and at least one."""
        victims: list[Page] = []
        lacking_bytes = wanted_bytes - self.allocator.free_bytes
        for page in self._order if lacking_bytes > 0 else filter(None, [self._order.victim()]):
            if _is_needed(page, spare) or (page.due_at >= due_at and not page.is_spare):
                break
            victims.append(page)
            lacking_bytes -= self.page_bytes(page.key)
            if lacking_bytes <= 0:
                break
        return victims

    def _demotion_would_help(self, spare: Container[bytes]) -> bool:
        page = self._order.victim()
        return page is not None and (_is_needed(page, spare) or bool(self._copying))

    def _drop(self, pages: Sequence[Page]) -> None:
        self._order.remove(pages)
        self._unlink(pages)
        self.allocator.free([page.handle for page in pages])

    def _unlink(self, pages: Sequence[Page]) -> None:
        if self._copying and any(page.key in self._copying for page in pages):
            self.end_copy()
        self._catalogue.remove(pages)


def _is_needed(page: Page, spare: Container[bytes] | None) -> bool:
    return spare is not None and not page.is_spare and page.key not in spare


def _postpone(chain: Sequence[Page], due_times: Iterable[float]) -> None:
    """`due_times` are from the last page back. No page comes due before those after it, so a
    tail always goes before its prefix."""
    latest = -math.inf
    for page, due_at in zip(reversed(chain), due_times, strict=False):
        if due_at > latest:
            latest = due_at
        if page.due_at > latest:
            latest = page.due_at
        page.due_at = latest
