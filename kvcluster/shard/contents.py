"""A shard's store behind its lock."""

import threading
import time
from collections.abc import Callable, Container

from kvcluster.config.schema import CacheConfig
from kvcluster.errors import PoolError
from kvcluster.pool.geometry import Footprint
from kvcluster.protocol.records import Geometry
from kvcluster.shard.backpressure import Outlet
from kvcluster.shard.media import Media
from kvcluster.store.eviction.policy import make_policy
from kvcluster.store.invalidation import Fences, Selector
from kvcluster.store.pins import Pins
from kvcluster.store.records import Event, Reservation
from kvcluster.store.reserving import WouldLosePagesError
from kvcluster.store.tiered_store import TieredStore
from kvcluster.store.voids import Invalidation

REST_S = 0.001
"""Between slices of long work. Python's locks are not fair, so without it no other thread might
get the shard's lock, and each would wait 5 ms for the GIL after every call that blocks."""

Reserver = Callable[[TieredStore, Container[int]], Reservation]
"""Calls one of the store's `begin_` methods, with the tiers that are to be protected."""


class Contents:
    """`with contents as store:` holds the lock. Never do I/O inside it."""

    def __init__(self, media: Media, cache: CacheConfig, fences: Fences | None = None) -> None:
        self.media = media
        self.geometry: Geometry | None = None
        self.is_draining = False
        self.listeners: list[Callable[[list[Event]], object]] = []
        """Each hears the store's events in order, under the lock."""
        self.on_filled: list[Callable[[], None]] = []
        self._fences = fences or Fences(time.monotonic)
        self.admits = self._fences.admit
        policy = make_policy(cache.eviction, time.monotonic)
        self._store = TieredStore(
            media.allocators(), time.monotonic, policy, cache.tenant_share, media.disk_bytes
        )
        self.pins = Pins(self._store, time.monotonic)
        self._lock = threading.RLock()
        self._outlets: dict[int, Outlet] = {}

    def prepare(self, geometry: Geometry, footprint: Footprint) -> None:
        """Makes ready for such pages, or raises `PoolError`. The first geometry is the default."""
        self.media.require_room(geometry.layout)
        self.media.window_for(max(footprint.page_bytes))
        with self as store:
            if not store.lay_out(footprint):
                raise PoolError("a tier cannot number so many pages; raise block_size")
            self.geometry = self.geometry or geometry

    def add_outlet(self, tier: int, patience_s: float, wake: Callable[[], None]) -> Outlet:
        """From now on a writer waits up to `patience_s` before it loses a page of that tier."""
        outlet = self._outlets[tier] = Outlet(self._lock, patience_s, wake)
        return outlet

    def note_filled(self, first_tier: int = 0) -> None:
        """There may now be pages to offload, spill or write, in this tier or a lower one."""
        for wake in self.on_filled:
            wake()
        for tier, outlet in self._outlets.items():
            if tier >= first_tier:
                outlet.wake()

    def reserve(self, begin: Reserver) -> Reservation:
        """Calls `begin`, and again after each wait for an outlet, during which the lock is free."""
        protected, since = set(self._outlets), time.monotonic()
        with self as store:
            while True:
                try:
                    return begin(store, protected)
                except WouldLosePagesError as refusal:
                    if not self._outlets[refusal.tier].wait(refusal.num_bytes, since):
                        protected.remove(refusal.tier)

    def invalidate(self, selector: Selector, token: bytes, hold_s: float) -> Invalidation:
        """Voids matching pages, and takes no more for `hold_s` or until `token` comes again."""
        with self as store:
            self._fences.set(selector, token, hold_s)
            return store.sweeper.invalidate(selector)

    def in_slices(self, step: Callable[[TieredStore], bool]) -> None:
        """Calls `step` under the lock until it returns False, and lets others in between."""
        while True:
            with self as store:
                if not step(store):
                    return
            time.sleep(REST_S)

    def __enter__(self) -> TieredStore:
        self._lock.acquire()
        return self._store

    def __exit__(self, *_: object) -> None:
        try:
            if events := self._store.drain_events():
                for listener in self.listeners:
                    listener(events)
        finally:
            self._lock.release()
