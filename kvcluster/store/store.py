"""A shard's pages by key. It does no I/O and takes no lock: its caller serialises calls."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from functools import cache

from kvcluster.errors import PoolError
from kvcluster.keys.ranks import group_of
from kvcluster.pool.allocator import Allocator, Handle
from kvcluster.store.eviction import EvictionPolicy, LeastRecentlyUsed
from kvcluster.store.invalidation import Selector
from kvcluster.store.order import EvictionOrder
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
        self.spare_bytes = 0
        self.saved_bytes = 0
        self.peak_save_bytes = 0
        """The most that one save has added lately."""
        self.pages_by_namespace: Counter[bytes] = Counter()
        self.pages_by_group: Counter[int] = Counter()
        self.on_eviction: Callable[[bytes], None] = lambda key: None
        self._copying: dict[bytes, Page] = {}
        self._clock = clock
        self._page_bytes = [band.page_bytes for band in allocator.geometry.bands]
        self._order = EvictionOrder()
        self._pages: dict[bytes, Page] = {}
        self._leases: dict[LeaseId, Lease] = {}
        self._changes: dict[bytes, bool] = {}

    def __len__(self) -> int:
        return len(self._pages)

    def __contains__(self, key: object) -> bool:
        return key in self._pages

    @property
    def num_leases(self) -> int:
        return len(self._leases)

    def pin(
        self, lease_id: LeaseId, keys: Sequence[bytes], ttl_s: float, *, is_use: bool = True
    ) -> list[int | None]:
        """Each key's offset, or None if it is absent. Pinning again replaces the lease.

        What is read at the offsets is right only if `release` afterwards returns True.
        Without `is_use`, as for a spill, the pages stay as cold as they were.
        """
        found = [self._pages.get(key) for key in keys]
        pages = [page for page in found if page is not None]
        self._hold(pages)
        if is_use:
            _postpone(pages, [self._clock() + self.policy.loaded()] * len(pages))
        self.release(lease_id)
        if pages:
            self._leases[lease_id] = Lease(pages, self._clock() + ttl_s)
        offset = self.allocator.offset
        return [None if page is None else offset(page.handle) for page in found]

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
        chain = [None if even_if_present else self._pages.get(key) for key in keys]
        # Held first, or room for this chain's tail could be made from its own prefix.
        self._hold([page for page in chain if page is not None])
        offsets, lacking_bytes, now = {}, 0, self._clock()
        due_at = {key: now + worth for key, worth in zip(keys, worths or (), strict=False)}
        for position, key in enumerate(keys):
            if chain[position] is None:
                handle = self._allocate(group_of(key), spare, due_at.get(key, math.inf))
                if handle is None:
                    if spare is not None and self._demotion_would_help(spare):
                        rest = zip(keys, chain, strict=True)
                        lacking_bytes = sum(self.page_bytes(k) for k, page in rest if not page)
                    break
                own = origin if isinstance(origin, Origin) else origin[key]
                chain[position] = Page(key, handle, own)
                offsets[position] = self.allocator.offset(handle)
        self._leases[lease_id] = Lease(
            [page for page in chain if page is not None],
            math.inf,
            is_save=not (even_if_present or due_at),
            due_at=due_at,
        )
        if lacking_bytes:
            self.release(lease_id)
            raise EvictionRefusedError(lacking_bytes)
        if not offsets:
            self.commit(lease_id)  # all that it found is now wanted here, also if it was transient
        return offsets

    def commit(self, lease_id: LeaseId) -> bool:
        """Makes a reservation's pages, now fully written, readable. False if it is gone or void."""
        self.fill(lease_id)
        return self.release(lease_id)

    def fill(self, lease_id: LeaseId, transient: Container[bytes] = ()) -> None:
        """`commit`, but the pages stay leased. Those with a `transient` key go when unleased."""
        lease = self._leases.get(lease_id)
        if lease is None or lease.is_void:
            return
        added_bytes = 0
        num_found = next(
            (n for n, p in enumerate(lease.pages) if not p.committed), len(lease.pages)
        )
        for position, page in enumerate(lease.pages):
            if not page.committed and (twin := self._pages.get(page.key)) is not None:
                self.allocator.free(page.handle)  # another writer was faster
                self._hold([twin])
                lease.pages[position] = page = twin
            elif not page.committed:
                page.committed, page.transient, page.pins = True, True, 1
                self._pages[page.key] = page
                self.pages_by_namespace[page.origin.namespace] += 1
                self.pages_by_group[group_of(page.key)] += 1
                added_bytes += self.page_bytes(page.key)
            if page.is_spare and page.key not in transient:
                self._set_spare(page, False)
            if page.transient and page.key not in transient:
                page.transient = False
                self._note_change(page.key, present=True)
        self._grant(lease, num_found, added_bytes)

    def release(self, lease_id: LeaseId) -> bool:
        """Ends a lease and frees what it left uncommitted. True if it was good until now."""
        lease = self._leases.pop(lease_id, None)
        if lease is None:
            return False
        evictable = []
        for page in reversed(lease.pages):
            if page.committed:
                page.pins -= 1
            if page.pins:
                continue
            if self._pages.get(page.key) is not page:  # never committed, or invalidated
                self.allocator.free(page.handle)
            elif page.transient:
                self._unlink(page)
                self.allocator.free(page.handle)
            else:
                if page.key not in self._copying:
                    self.allocator.unpin(page.handle)
                evictable.append(page)
        self._order.add(evictable)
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
        for page in doomed:
            if page.pins:
                self._unlink(page)  # its last release frees the slot
            else:
                self._drop(page)
        return [page.key for page in doomed]

    def page_bytes(self, key: bytes) -> int:
        return self._page_bytes[group_of(key)]

    def mark_spare(self, keys: Sequence[bytes], is_spare: bool = True) -> None:
        """A peer now keeps these, so they go first. Saving or receiving one again undoes it."""
        found = (self._pages.get(key) for key in reversed(keys))
        changed = [page for page in found if page is not None and page.is_spare != is_spare]
        unleased = [page for page in dict.fromkeys(changed) if not page.pins]
        for page in changed:
            self._set_spare(page, is_spare)
        for page in unleased:
            self._order.remove(page)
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
        for page in self._copying.values():
            self.allocator.pin(page.handle)
        return [self.allocator.offset(page.handle) for page in self._copying.values()]

    def end_copy(self) -> bool:
        """True if what was read is right: no page went, and no writer needed them moved."""
        pages, self._copying = self._copying, {}
        for page in pages.values():
            if not page.pins:
                self.allocator.unpin(page.handle)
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

    def drain_changes(self, everything: bool = False) -> dict[bytes, bool]:
        """Keys that came (True) or went (False) since the last call, or all that are present."""
        changes, self._changes = self._changes, {}
        if everything:
            return {key: True for key, page in self._pages.items() if not page.transient}
        return changes

    def check_invariants(self) -> None:
        self.allocator.check_invariants()
        leased = [page for lease in self._leases.values() for page in lease.pages]
        pins = Counter(page.handle for page in leased if page.committed)
        stored = self._pages.values()
        owned = {page.handle: page for page in (*stored, *leased)}.values()
        bands = self.allocator.geometry.bands
        rules = {
            "pins match leases": all(page.pins == pins[page.handle] for page in owned),
            "transient pages are leased": all(page.pins for page in stored if page.transient),
            "unleased pages are evictable": Counter(self._order)
            == Counter(page for page in stored if not page.pins),
            "spare copies are counted": self.spare_bytes
            == sum(self.page_bytes(page.key) for page in stored if page.is_spare),
            "no page shares a slot": len({self.allocator.offset(p.handle) for p in owned})
            == len(owned),
            "no slot has leaked": self.allocator.used_bytes
            == sum(bands[group_of(page.key)].page_bytes for page in owned),
            "groups are counted": self.pages_by_group == Counter(map(group_of, self._pages)),
            "namespaces are counted": self.pages_by_namespace
            == Counter(page.origin.namespace for page in stored),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise PoolError(f"the store's invariants are broken: {', '.join(broken)}")

    def _hold(self, pages: Sequence[Page]) -> None:
        for page in pages:
            if not page.pins:
                if page.key not in self._copying:
                    self.allocator.pin(page.handle)
                self._order.remove(page)
            page.pins += 1

    def _grant(self, lease: Lease, num_found: int, added_bytes: int) -> None:
        pages, now = lease.pages, self._clock()
        if lease.due_at:
            for page in pages:  # of several chains, so one's worth says nothing of another's
                page.due_at = max(page.due_at, lease.due_at[page.key])
        elif lease.is_save:
            lease.is_save = False  # a second `fill` is not a second request
            self.saved_bytes += added_bytes
            self.peak_save_bytes = max(added_bytes, self.peak_save_bytes * 15 // 16)
            granted, num_shared = self.policy.saved([page.key for page in pages], num_found)
            for page in pages[num_shared:]:
                page.due_at = -math.inf
            due_at = {seconds: now + seconds for seconds in set(granted)}  # one float for a run
            _postpone(pages, [due_at[seconds] for seconds in granted])
        else:
            _postpone(pages, [now + self.policy.loaded()] * len(pages))

    def _set_spare(self, page: Page, is_spare: bool) -> None:
        self.spare_bytes += (is_spare - page.is_spare) * self.page_bytes(page.key)
        page.is_spare = is_spare

    def _allocate(self, band: int, spare: Container[bytes] | None, due_at: float) -> Handle | None:
        while (handle := self.allocator.allocate(band)) is None:
            page = self._order.victim()
            if page is None or _is_needed(page, spare):
                return None
            if page.due_at >= due_at and not page.is_spare:
                return None
            if self.allocator.could_make_room(band):
                was_spare = page.is_spare
                self._drop(page)
                self.num_evictions += 1
                if not was_spare:
                    self.on_eviction(page.key)
            elif spare is not None or not self.end_copy():
                return None
        return handle

    def _demotion_would_help(self, spare: Container[bytes]) -> bool:
        page = self._order.victim()
        return page is not None and (_is_needed(page, spare) or bool(self._copying))

    def _drop(self, page: Page) -> None:
        self._order.remove(page)
        self._unlink(page)
        self.allocator.free(page.handle)

    def _unlink(self, page: Page) -> None:
        if page.key in self._copying:
            self.end_copy()
        if page.is_spare:
            self._set_spare(page, False)
        del self._pages[page.key]
        self.pages_by_group[group_of(page.key)] -= 1
        namespace = page.origin.namespace
        self.pages_by_namespace[namespace] -= 1
        if not self.pages_by_namespace[namespace]:
            del self.pages_by_namespace[namespace]
        if not page.transient:
            self._note_change(page.key, present=False)

    def _note_change(self, key: bytes, present: bool) -> None:
        # Coming and going cancel out, which bounds the backlog while nobody drains it.
        if self._changes.pop(key, None) is None:
            self._changes[key] = present


def _is_needed(page: Page, spare: Container[bytes] | None) -> bool:
    return spare is not None and not page.is_spare and page.key not in spare


def _postpone(chain: Sequence[Page], due_times: Sequence[float]) -> None:
    """No page comes due before those after it, so a tail always goes before its prefix."""
    latest = -math.inf
    for page, due_at in zip(reversed(chain), reversed(due_times), strict=True):
        page.due_at = latest = max(latest, due_at, page.due_at)
