"""A shard's stores behind their lock."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import takewhile
from typing import Any, cast

from kvcluster.errors import PoolError, UnavailableError
from kvcluster.keys.ranks import group_of, groups_of
from kvcluster.memory.extents import Extent, extents_of
from kvcluster.memory.host import HostBuffer
from kvcluster.memory.mapping import PoolMemory
from kvcluster.pool.allocator import Allocator, PageMove
from kvcluster.pool.geometry import PoolGeometry
from kvcluster.pool.layout import PageLayout
from kvcluster.protocol.engine import Chain
from kvcluster.protocol.records import Geometry
from kvcluster.shard.departures import Departures
from kvcluster.store.demotion import Demotion, Demotions
from kvcluster.store.eviction.policy import make_policy
from kvcluster.store.invalidation import Fences, Selector
from kvcluster.store.records import LeaseId
from kvcluster.store.spilling import Spill, Spills
from kvcluster.store.store import EvictionRefusedError, Store


def host_geometry(layout: PageLayout, num_bytes: int) -> PoolGeometry:
    try:
        return PoolGeometry.within(layout, num_bytes)
    except PoolError as error:
        raise PoolError(f"pool.host_size: {error}") from None


class Contents:
    """`with contents as store:` holds the lock, for both tiers. Never do I/O inside it."""

    def __init__(
        self,
        memory: PoolMemory,
        host: HostBuffer | None = None,
        patience_s: float = 0.0,
        eviction: str = "lru",
        fences: Fences | None = None,
    ) -> None:
        """`patience_s` is how long a reservation may wait for its victims to reach `host`."""
        self.pool_bytes = memory.num_bytes
        self.geometry: Geometry | None = None
        self.stores: list[Store] = []
        """The pool's, then the host tier's if there is one. Empty until there is a geometry."""
        self.demotions: Demotions | None = None
        self.spills: list[Spills] = []
        """For each of the stores."""
        self.is_draining = False
        self.filled = threading.Event()
        """Set when there may be pages to spill."""
        self.nudge = threading.Event()
        """Set when there may be pages to demote."""
        self._memory = memory
        self.host = host
        self._eviction = eviction
        self._patience_s = patience_s
        self._lock = threading.RLock()
        self._demoted = threading.Condition(self._lock)
        self._wanted_bytes: dict[LeaseId, int] = {}
        self._copying_since: float | None = None
        self._num_rounds = self._num_fruitless = 0
        self._page_bytes: list[int] = []
        self._fences = fences or Fences(time.monotonic)
        self._departures = Departures()

    def adopt(self, geometry: Geometry) -> None:
        """Lays the pool out, the first time that it is called."""
        with self._lock:
            if self.geometry is not None:
                return
            pool = PoolGeometry.within(geometry.layout, self._memory.num_bytes)
            stores = [_store_in(self._memory, pool, self._eviction)]
            if self.host is not None:
                below = host_geometry(geometry.layout, self.host.num_bytes)
                stores.append(_store_in(self.host, below, "lru"))
                self.demotions = Demotions(*stores)
            for store in stores:
                store.on_eviction = self._departures.on_eviction(store.on_eviction)
            self._page_bytes = [band.page_bytes for band in pool.bands]
            self.spills = [Spills(store, time.monotonic) for store in stores]
            self.stores, self.geometry = stores, geometry

    def reserve(
        self,
        lease_id: LeaseId,
        keys: list[bytes],
        chain: Chain,
        *,
        even_if_present: bool = False,
        check: Callable[[], object] = lambda: None,
    ) -> dict[int, int] | None:
        """`Store.reserve`, or None if an invalidation has voided the chain's load or save.

        It lets go of the lock while it waits for a demotion. `check` runs after each wait.
        """
        deadline = time.monotonic() + self._patience_s
        with self as store:
            below = self.stores[1] if self.demotions else None
            while True:
                check()
                if not self._fences.admit(chain.origin, chain.began_at):
                    return None
                try:
                    return store.reserve(
                        lease_id, keys, chain.origin, even_if_present=even_if_present, spare=below
                    )
                except EvictionRefusedError as refusal:
                    if not self._await_demotion(lease_id, refusal.num_bytes, deadline):
                        below = None

    def reserve_spill(self, lease_id: LeaseId, spill: Spill, began_at: float) -> list[int]:
        """Offsets in the lowest tier for its first pages, up to one that was invalidated."""
        with self._lock:
            admits = cache(partial(self._fences.admit, began_at=began_at))
            admitted = [] if self.is_draining else takewhile(admits, spill.origins)
            origins = dict(zip(spill.keys, admitted, strict=False))
            offsets = self.stores[-1].reserve(
                lease_id, list(origins), origins, even_if_present=True, worths=spill.worths
            )
            return list(offsets.values())

    def note_filled(self) -> None:
        self.nudge.set()
        self.filled.set()

    def begin_demotion(self) -> Demotion | None:
        with self._lock:
            if self.demotions is None:
                return None
            demotion = self.demotions.begin(sum(self._wanted_bytes.values()))
            if demotion is None:
                self._end_round(fruitless=self.demotions.is_blocked)
            else:
                self._copying_since = time.monotonic()
            return demotion

    def end_demotion(self, copied: bool) -> bool:
        with self._lock:
            self._copying_since = None
            self._end_round(fruitless=not copied)
            self.filled.set()
            return self.demotions is not None and self.demotions.end(copied)

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        """In either tier."""
        with self._lock:
            return list(map(any, zip(*(store.has(keys) for store in self.stores), strict=True)))

    def invalidate(self, selector: Selector, token: bytes, hold_s: float) -> int:
        """Drops matching pages, and takes no more for `hold_s` or until `token` comes again."""
        with self._lock:
            self._fences.set(selector, token, hold_s)
            dropped = {key for store in self.stores for key in store.invalidate(selector)}
            self._departures.invalidated(dropped)
            return len(dropped)

    def recall(self, keys: Sequence[bytes]) -> list[tuple[float, str]]:
        with self._lock:
            return self._departures.recall(keys)

    def page_bytes(self, key: bytes) -> int:
        """Of a storage key, or of a slice tag."""
        return self._page_bytes[group_of(key)]

    def extents(self, keys: Iterable[bytes], offsets: Iterable[int]) -> list[Extent]:
        return extents_of(offsets, map(self._page_bytes.__getitem__, groups_of(keys)))

    def _await_demotion(self, lease_id: LeaseId, num_bytes: int, deadline: float) -> bool:
        """False if waiting is of no use: time is up, or the host tier takes nothing."""
        if self._copying_since is not None:  # a stuck copy delays only those that came early
            deadline = min(deadline, self._copying_since + self._patience_s)
        rounds, fruitless = self._num_rounds, self._num_fruitless
        self._wanted_bytes[lease_id] = num_bytes
        self.nudge.set()
        self._demoted.wait_for(lambda: self._num_rounds > rounds, deadline - time.monotonic())
        self._wanted_bytes.pop(lease_id, None)
        return self._num_fruitless == fruitless and time.monotonic() < deadline

    def _end_round(self, fruitless: bool) -> None:
        self._num_rounds += 1
        self._num_fruitless += fruitless
        self._demoted.notify_all()

    def __enter__(self) -> Store:
        if not self.stores:
            raise UnavailableError("the shard has no page geometry yet")
        self._lock.acquire()
        return self.stores[0]

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _store_in(memory: PoolMemory | HostBuffer, geometry: PoolGeometry, eviction: str) -> Store:
    return Store(
        Allocator(geometry, partial(_move, memory)),
        time.monotonic,
        make_policy(eviction, time.monotonic),
    )


def _move(memory: PoolMemory | HostBuffer, moves: Sequence[PageMove]) -> None:
    source = [Extent(move.source, move.size) for move in moves]
    destination = [Extent(move.destination, move.size) for move in moves]
    memory.copy_from(cast(Any, memory), source, destination)
